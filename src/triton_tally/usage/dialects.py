"""The SQL that SQLite and PostgreSQL spell differently."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import BigInteger, Connection, Table
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement


class MonthStart(FunctionElement):
    """SQL for the start of the month, in UTC, that a time lies in."""

    type = BigInteger()
    inherit_cache = True


@compiles(MonthStart)
def _month_start(element: MonthStart, compiler: Any, **options: Any) -> str:
    seconds = f"{compiler.process(element.clauses, **options)} / 1000"
    if compiler.dialect.name == "sqlite":
        return f"1000 * strftime('%s', {seconds}, 'unixepoch', 'start of month')"
    return f"1000 * CAST(extract(epoch FROM date_trunc('month', to_timestamp({seconds}), 'UTC')) AS bigint)"


def add_to(connection: Connection, totals: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """An upsert: insert the rows. Where one's primary key is taken, add its other columns to what is there."""
    if rows:
        connection.execute(_upsert(connection.dialect.name, totals), rows)


@cache
def _upsert(dialect: str, totals: Table) -> Any:
    if dialect == "sqlite":
        from sqlalchemy.dialects.sqlite import insert
    else:
        from sqlalchemy.dialects.postgresql import insert  # type: ignore[assignment]
    statement = insert(totals)
    sums = {each.name: each + statement.excluded[each.name] for each in totals.c if not each.primary_key}
    return statement.on_conflict_do_update(index_elements=totals.primary_key, set_=sums)
