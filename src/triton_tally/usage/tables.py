"""The usage database's tables. A new one is made from these. A change also needs a migration."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, MetaData, Table

from triton_tally.usage.dialects import ANY_TEXT
from triton_tally.usage.record import COUNTS
from triton_tally.usage.times import DAY, HOUR

REVISION = "0002"  # the latest migration
VERSION_TABLE = "tally_version"

_LABELS = ("account", "key_id", "model", "adapter", "kind", "outcome", "prices")
SUMS = ("requests", *COUNTS)

metadata = MetaData()


def _columns(kind: Any, *names: str, nullable: bool = False, primary_key: bool = False) -> list[Column]:
    return [Column(name, kind, nullable=nullable, primary_key=primary_key) for name in names]


def _totals(name: str, labels: tuple[str, ...]) -> Table:
    start = Column("time", BigInteger, primary_key=True)
    columns = [start, *_columns(ANY_TEXT, *labels, primary_key=True), *_columns(BigInteger, *SUMS)]
    return Table(name, metadata, *columns, sqlite_with_rowid=False)


identity = Table("tally_identity", metadata, Column("id", ANY_TEXT, primary_key=True))
"""One random row, by which a gateway tells that its server records into the same database."""

records = Table(
    "tally_records",
    metadata,
    Column("id", ANY_TEXT, primary_key=True),
    *_columns(BigInteger, "time", *COUNTS),
    *_columns(ANY_TEXT, "request_id", *_LABELS, "end_user"),
    *_columns(Integer, "part", "parts"),
    *_columns(BigInteger, "queue_ms", "first_token_ms", "total_ms", nullable=True),
    Index("tally_records_by_time", "time"),
    Index("tally_records_by_account", "account", "time"),
    Index("tally_records_by_request", "request_id"),
)

daily = _totals("tally_daily_totals", _LABELS)  # there may be millions of users, and most reports need none
Index("tally_daily_totals_by_key", daily.c.key_id, daily.c.time)

TOTALS = {
    daily: DAY,
    _totals("tally_daily_user_totals", (*_LABELS, "end_user")): DAY,
    _totals("tally_hourly_user_totals", (*_LABELS, "end_user")): HOUR,
}
"""Sums of records, the smallest table first, each with the time that one of its rows covers."""

keys = Table(
    "tally_keys",
    metadata,
    Column("id", ANY_TEXT, primary_key=True),
    Column("digest", ANY_TEXT, nullable=False, unique=True),
    *_columns(ANY_TEXT, "account", "budget_period", "models"),
    *_columns(Boolean, "admin"),
    *_columns(BigInteger, "created"),
    *_columns(BigInteger, "budget_tokens", "rpm", "tpm", "max_parallel", "expires", "revoked", nullable=True),
)

key_resets = Table("tally_key_resets", metadata, Column("time", BigInteger, primary_key=True, autoincrement=False))
"""When `tally keys reset` ran. Only keys that were made after the last reset make the gateway demand one."""

reservations = Table(
    "tally_reservations",
    metadata,
    Column("request_id", ANY_TEXT, primary_key=True),
    Column("part", Integer, primary_key=True),
    *_columns(ANY_TEXT, "key_id"),
    *_columns(BigInteger, "tokens", "expected_tokens", "running_until"),
    *_columns(Boolean, "admitted"),
    Index("tally_reservations_by_key", "key_id"),
)
"""See reservations.py."""

recent = Table(
    "tally_recent_use",
    metadata,
    Column("key_id", ANY_TEXT, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    *_columns(BigInteger, "requests", "tokens"),
)
"""What each key with limits has used in each second of the last minute."""


def labels_of(totals: Table) -> list[str]:
    return [column.name for column in totals.primary_key if column.name != "time"]
