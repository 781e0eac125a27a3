"""Budgets in money, accounts, managed keys, the feed, the client's own request id, and image tokens."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text, text

revision = "0003"
down_revision = "0002"

_SUMS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens", "image_tokens")


def upgrade() -> None:
    _records()
    _totals()
    _keys()
    _accounts()


def _records() -> None:
    op.add_column("tally_records", Column("client_request_id", Text, nullable=False, server_default=""))
    op.add_column("tally_records", Column("position", BigInteger))
    op.create_index("tally_records_by_client_request", "tally_records", ["client_request_id"])
    op.create_index("tally_records_by_position", "tally_records", ["position", "time"])
    op.create_table("tally_feed", Column("position", BigInteger, primary_key=True, autoincrement=False))
    op.create_table(
        "tally_corrections",
        Column("id", Text, primary_key=True),
        Column("time", BigInteger, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("account", "entry")),
        Column("position", BigInteger),
    )
    op.create_index("tally_corrections_by_position", "tally_corrections", ["position", "time"])


def _totals() -> None:
    for table in ("records", "daily_totals", "daily_user_totals", "hourly_user_totals"):
        op.add_column(f"tally_{table}", Column("image_tokens", BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "tally_daily_account_totals",
        Column("time", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("account", "prices")),
        *(Column(name, BigInteger, nullable=False) for name in _SUMS),
        sqlite_with_rowid=False,
    )
    op.create_index("tally_daily_account_totals_by_account", "tally_daily_account_totals", ["account", "time"])
    sums = ", ".join(f"sum({name})" for name in _SUMS)
    op.execute(
        f"INSERT INTO tally_daily_account_totals SELECT time, account, prices, {sums} "
        "FROM tally_daily_totals GROUP BY time, account, prices"
    )


def _keys() -> None:
    op.add_column("tally_keys", Column("name", Text, nullable=False, server_default=""))
    for name in ("budget_cost", "old_digest"):
        op.add_column("tally_keys", Column(name, Text))
    for name in ("last_used", "rotated", "grace_until"):
        op.add_column("tally_keys", Column(name, BigInteger))
    connection = op.get_bind()
    for use in connection.execute(text("SELECT key_id, max(time) AS last FROM tally_records GROUP BY key_id")).all():
        connection.execute(text("UPDATE tally_keys SET last_used = :last WHERE id = :key_id"), use._asdict())
    op.create_table(
        "tally_changes",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("time", BigInteger, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("actor", "action", "account", "key_id", "details")),
    )
    op.create_table("tally_model_names", Column("name", Text, primary_key=True))
    used = "SELECT model FROM tally_daily_totals UNION SELECT adapter FROM tally_daily_totals WHERE adapter <> ''"
    op.execute(f"INSERT INTO tally_model_names {used}")


def _accounts() -> None:
    op.create_table(
        "tally_accounts",
        Column("account", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("prices", "budget_period", "models")),
        *(Column(name, BigInteger) for name in ("budget_tokens", "rpm", "tpm", "max_parallel", "expires")),
        Column("budget_cost", Text),
    )
    op.add_column("tally_reservations", Column("account", Text, nullable=False, server_default=""))
    op.add_column("tally_reservations", Column("cost", Text, nullable=False, server_default="0"))
    op.execute(
        "UPDATE tally_reservations SET account = coalesce((SELECT account FROM tally_keys WHERE id = key_id), '')"
    )
    op.create_index("tally_reservations_by_account", "tally_reservations", ["account"])
    op.execute("ALTER TABLE tally_recent_use RENAME COLUMN key_id TO scope")
