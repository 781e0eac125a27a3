"""The first tables. A migration is never edited after a release, so it imports nothing of Tally."""

import uuid
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, Text

revision = "0001"
down_revision = None

_COUNTS = "prompt_tokens cached_tokens completion_tokens reasoning_tokens"
_LABELS = "account key_id model adapter kind outcome prices"


def upgrade() -> None:
    identity = op.create_table("tally_identity", *_primary(Text, "id"))
    op.bulk_insert(identity, [{"id": uuid.uuid4().hex}])

    op.create_table(
        "tally_records",
        *_primary(Text, "id"),
        *_required(BigInteger, f"time {_COUNTS}"),
        *_required(Text, f"request_id {_LABELS} end_user"),
        *_required(Integer, "part parts"),
        *_optional(BigInteger, "queue_ms first_token_ms total_ms"),
    )
    op.create_index("tally_records_by_time", "tally_records", ["time"])
    op.create_index("tally_records_by_account", "tally_records", ["account", "time"])
    op.create_index("tally_records_by_request", "tally_records", ["request_id"])

    for name in ("tally_daily_totals", "tally_daily_user_totals", "tally_hourly_user_totals"):
        labels = f"{_LABELS} end_user" if "user" in name else _LABELS
        sums = _required(BigInteger, f"requests {_COUNTS}")
        op.create_table(name, *_primary(BigInteger, "time"), *_primary(Text, labels), *sums, sqlite_with_rowid=False)
    op.create_index("tally_daily_totals_by_key", "tally_daily_totals", ["key_id", "time"])

    op.create_table(
        "tally_keys",
        *_primary(Text, "id"),
        Column("digest", Text, nullable=False, unique=True),
        *_required(Text, "account budget_period models"),
        *_required(Boolean, "admin"),
        *_required(BigInteger, "created"),
        *_optional(BigInteger, "budget_tokens rpm tpm max_parallel expires revoked"),
    )

    op.create_table(
        "tally_reservations",
        *_primary(Text, "request_id"),
        *_primary(Integer, "part"),
        *_required(Text, "key_id"),
        *_required(BigInteger, "tokens expected_tokens running_until"),
        *_required(Boolean, "admitted"),
    )
    op.create_index("tally_reservations_by_key", "tally_reservations", ["key_id"])

    op.create_table(
        "tally_recent_use",
        *_primary(Text, "key_id"),
        *_primary(BigInteger, "time"),
        *_required(BigInteger, "requests tokens"),
    )


def _primary(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, primary_key=True) for name in names.split()]


def _required(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind) for name in names.split()]
