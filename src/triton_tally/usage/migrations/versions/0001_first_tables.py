"""The first tables, where migrations start. A new database needs none: it is made from `tables.py`."""

revision = "0001"
down_revision = None
