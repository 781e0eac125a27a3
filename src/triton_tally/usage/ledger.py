"""Putting records into the database exactly once, and pruning them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter

from sqlalchemy import Connection, Table, delete, insert, select

from triton_tally.usage import journal, reservations, tables
from triton_tally.usage.database import Database
from triton_tally.usage.dialects import add_to
from triton_tally.usage.record import COUNTS, Record

_BATCH = 500  # records in a transaction, so that a backlog keeps no other writer waiting for long
_COLUMNS = tables.records.columns.keys()
_values_of = attrgetter(*_COLUMNS)
_counts_of = attrgetter(*COUNTS)


def add_records(database: Database, records: Iterable[Record]) -> None:
    """Idempotent: a record that is there already is skipped, so the same can be added again after a failure."""
    remaining = iter(records)
    while batch := {record.id: record for record in islice(remaining, _BATCH)}:
        with database.writing() as connection:
            known = set(connection.scalars(select(tables.records.c.id).where(tables.records.c.id.in_(batch))))
            if fresh := [record for record in batch.values() if record.id not in known]:
                _add_fresh(connection, fresh)


def recover(database: Database, interrupted: Callable[[Record], None] = lambda _: None) -> None:
    """Add what dead processes of this machine left in their journals. `interrupted` is told of each open request."""

    def closing_open(records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if not record.outcome:
                record.outcome = "interrupted"
                cut.append(record)
            yield record

    for folder in journal.writers(database.folder):
        cut: list[Record] = []
        with journal.abandoned(folder) as ours:
            if ours:
                add_records(database, closing_open(journal.last_states(folder)))
        for record in cut:
            interrupted(record)


def prune(database: Database, before: int) -> int:
    """Delete the records from before a time, and say how many they were. The totals stay as they are."""
    old = select(tables.records.c.id).where(tables.records.c.time < before).limit(10 * _BATCH)
    pruned = 0
    while True:
        with database.writing() as connection:
            deleted = connection.execute(delete(tables.records).where(tables.records.c.id.in_(old))).rowcount
        if not deleted:
            return pruned
        pruned += deleted


def _add_fresh(connection: Connection, records: Sequence[Record]) -> None:
    rows = [dict(zip(_COLUMNS, _values_of(record), strict=True)) for record in records]
    connection.execute(insert(tables.records), rows)
    for totals, width in tables.TOTALS.items():
        _add_to_totals(connection, totals, width, records)
    reservations.settle(connection, [record for record in records if record.reserved])


def _add_to_totals(connection: Connection, totals: Table, width: int, records: Iterable[Record]) -> None:
    labels = tables.labels_of(totals)
    labels_of = attrgetter(*labels)
    groups: dict[tuple, list[tuple]] = defaultdict(list)
    for record in records:
        requests = int(record.part == 0)
        group = (record.time - record.time % width, *labels_of(record))
        groups[group].append((requests, *_counts_of(record)))
    names = ("time", *labels, *tables.SUMS)
    sums = (group + tuple(map(sum, zip(*amounts, strict=True))) for group, amounts in groups.items())
    add_to(connection, totals, [dict(zip(names, row, strict=True)) for row in sums])
