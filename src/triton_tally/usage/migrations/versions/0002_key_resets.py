"""A table for `tally keys reset`."""

from alembic import op
from sqlalchemy import BigInteger, Column

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table("tally_key_resets", Column("time", BigInteger, primary_key=True, autoincrement=False))
