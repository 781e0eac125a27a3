"""Reading the usage database. A report takes whole days and hours from their totals, and only the rest from records."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from typing import Any

from msgspec import structs
from sqlalchemy import Connection, Select, Table, case, func, literal_column, select, union_all

from triton_tally.protocol.errors import refuse
from triton_tally.usage import tables
from triton_tally.usage.dialects import MonthStart
from triton_tally.usage.keys import all_keys
from triton_tally.usage.prices import EXACT, plain, read_prices
from triton_tally.usage.record import COUNTS, OUTCOMES, Record, shown
from triton_tally.usage.reservations import spent_tokens
from triton_tally.usage.times import DAY, END_OF_TIME, HOUR, MINUTE, read_time, to_datetime

Row = dict[str, Any]

TIME_FORMATS = {"month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H:00Z", "minute": "%Y-%m-%dT%H:%MZ"}
LABELS = {"key": "key_id", "user": "end_user"} | {
    name: name for name in ("account", "model", "adapter", "kind", "outcome")
}
"""The column behind each name that a report can be grouped or filtered by."""
GROUPS = (*TIME_FORMATS, *LABELS)

_WIDTHS = {"month": DAY, "day": DAY, "hour": HOUR, "minute": MINUTE}
_SOURCES = (*tables.TOTALS.items(), (tables.records, 1))
_MAX_PARTS = 100_000
_records = tables.records.c


@dataclass(frozen=True)
class Query:
    by: Sequence[str] = ()
    since: int = 0
    until: int = END_OF_TIME  # exclusive
    only: Mapping[str, Collection[str]] = field(default_factory=dict)  # the values that a label may have


def read_query(
    by: str, since: str | None, until: str | None, only: Mapping[str, Collection[str]], dashes: str = ""
) -> Query:
    """Reads flags or query parameters. An error names the field with `dashes` in front."""
    groups = list(dict.fromkeys(by.replace(",", " ").split()))
    if unknown := next((group for group in groups if group not in GROUPS), None):
        raise refuse(f"{dashes}by", f"must list some of {', '.join(GROUPS)}", unknown)
    start = read_time(since, f"{dashes}since") if since else 0
    end = read_time(until, f"{dashes}until") if until else END_OF_TIME
    if end <= start:
        raise refuse(f"{dashes}until", f"is exclusive, and must be later than {dashes}since", until)
    return Query(groups, start, end, only)


def totals(connection: Connection, query: Query) -> Iterator[Row]:
    """A row for each group that has any usage, in the order of the groups. Rows are fetched as they are needed."""
    width = min((_WIDTHS[name] for name in query.by if name in _WIDTHS), default=DAY)
    names = [*query.by, *query.only]
    sources = [(t, w) for t, w in _SOURCES if w <= width and all(LABELS.get(n, "time") in t.c for n in names)]
    if not (parts := [_part(query, *span) for span in _spans(query.since, query.until, sources)]):
        return
    every = (union_all(*parts) if len(parts) > 1 else parts[0]).subquery()
    groups = [*(every.c[name] for name in query.by), every.c.prices]
    statement = select(*groups, *(func.sum(every.c[name]) for name in tables.SUMS)).group_by(*groups).order_by(*groups)
    rows = connection.execute(statement.execution_options(yield_per=1000))
    for labels, by_price in groupby(rows, lambda row: row[: len(query.by)]):
        shown_labels = {name: _label(name, value) for name, value in zip(query.by, labels, strict=True)}
        yield shown_labels | _sums([row[len(query.by) :] for row in by_price])


def columns(connection: Connection, query: Query) -> list[str]:
    """The columns of the rows that `totals` gives."""
    priced = connection.scalar(select(tables.daily.c.time).where(tables.daily.c.prices != "").limit(1))
    return [*query.by, *tables.SUMS, *(() if priced is None else ("cost",)), "unpriced_tokens"]


def request_records(connection: Connection, request_id: str, account: str | None) -> list[Record]:
    """With `account`, only if the request is that account's."""
    if not request_id.isprintable():  # no stored id is like that, and PostgreSQL would refuse a NUL
        return []
    statement = _records_of(account).where(_records.request_id == request_id).order_by(_records.time, _records.part)
    return [Record(**row) for row in connection.execute(statement.limit(_MAX_PARTS)).mappings()]


def recent_requests(connection: Connection, limit: int, account: str | None) -> list[Row]:
    firsts = _records_of(account).where(_records.part == 0).order_by(_records.time.desc()).limit(limit)
    records = [Record(**row) for row in connection.execute(firsts).mappings()]
    return [merged(request_records(connection, r.request_id, r.account) if r.parts > 1 else [r]) for r in records]


def merged(records: Sequence[Record]) -> Row:
    """One request from the records of its parts. It has the first's labels, and the worst outcome."""
    first = records[0]
    ends = [record.time + record.total_ms for record in records if record.total_ms is not None]
    outcome = max((record.outcome for record in records), key=OUTCOMES.index)
    whole = structs.replace(first, outcome=outcome, total_ms=max(ends) - first.time if ends else None, prices="")
    sums = _sums([(record.prices, 0, *(getattr(record, name) for name in COUNTS)) for record in records])
    del sums["requests"]
    return shown(whole) | sums


def budgets(connection: Connection, account: str | None, now: int) -> list[Row]:
    return [
        {
            "key": key.id,
            "account": key.account,
            "budget_tokens": key.budget_tokens,
            "budget_period": key.budget_period,
            "spent_tokens": spent_tokens(connection, key, now),
        }
        for key in all_keys(connection)
        if key.budget_tokens is not None and key.status(now) == "active" and account in (None, key.account)
    ]


def _records_of(account: str | None) -> Select:
    every = select(tables.records)
    return every if account is None else every.where(_records.account == account)


def _spans(since: int, until: int, sources: Sequence[tuple[Table, int]]) -> Iterator[tuple[Table, int, int]]:
    """Cut a range of time into spans, each for the coarsest table whose rows fit it."""
    if since >= until:
        return
    (table, width), *finer = sources
    start, end = since + -since % width, until - until % width
    if start >= end:
        yield from _spans(since, until, finer)
    else:
        yield table, start, end
        yield from _spans(since, start, finer)
        yield from _spans(end, until, finer)


def _part(query: Query, table: Table, start: int, end: int) -> Select:
    groups = [(table.c[LABELS[name]] if name in LABELS else _bucket(table, name)).label(name) for name in query.by]
    requests = case((table.c.part == 0, 1), else_=0) if table is tables.records else table.c.requests
    columns = [*groups, table.c.prices, requests.label("requests"), *(table.c[name] for name in COUNTS)]
    filters = (table.c[LABELS[name]].in_(values) for name, values in query.only.items())
    return select(*columns).where(table.c.time >= start, table.c.time < end, *filters)


def _bucket(table: Table, name: str) -> Any:
    """The start of the month, day, hour or minute that a row lies in."""
    if name == "month":
        return MonthStart(table.c.time)
    return table.c.time - table.c.time % literal_column(str(_WIDTHS[name]))


def _label(name: str, value: Any) -> str:
    return to_datetime(int(value)).strftime(TIME_FORMATS[name]) if name in TIME_FORMATS else value


def _sums(by_price: Sequence[Sequence[Any]]) -> Row:
    """From rows of prices and then `SUMS`. There is a cost only if any has prices, and it leaves the others out."""
    amounts = [[int(amount) for amount in row[1:]] for row in by_price]
    row: Row = dict(zip(tables.SUMS, map(sum, zip(*amounts, strict=True)), strict=True))
    cost, unpriced = None, 0
    for (prices, *_), (_, prompt, cached, completion, _) in zip(by_price, amounts, strict=True):
        if prices:
            cost = EXACT.add(cost or Decimal(0), read_prices(prices).cost(prompt, cached, completion))
        else:
            unpriced += prompt + completion
    return row | ({} if cost is None else {"cost": plain(cost)}) | {"unpriced_tokens": unpriced}
