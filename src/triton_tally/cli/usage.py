"""`tally usage`."""

import argparse
from contextlib import closing
from pathlib import Path

from triton_tally.cli.database import add_database, add_format, open_database, print_rows, recover
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import flag
from triton_tally.usage import backup, reports, requests, storage
from triton_tally.usage.database import Database
from triton_tally.usage.times import read_time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="DATE", help="from this date or time on, in UTC")
    parser.add_argument("--until", metavar="DATE", help="up to the start of this date, or up to this time")
    parser.add_argument(
        "--by", default="account,model", metavar="LIST", help=f"some of {', '.join(reports.GROUPS)} (%(default)s)"
    )
    parser.add_argument("--account", metavar="NAME", help="only this account's usage")
    add_format(parser)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--request", metavar="ID", help="one request's usage, by its id or its response's")
    instead.add_argument("--prune-before", metavar="DATE", help="delete older records, and keep their totals")
    instead.add_argument("--backup", metavar="FILE", help="copy all records and keys to a new file, also while serving")
    instead.add_argument("--restore", metavar="FILE", help="put a backup in the database's place")
    add_database(parser)


def run(arguments: argparse.Namespace) -> int:
    only = {} if arguments.account is None else {"account": [arguments.account]}
    query = reports.read_query(arguments.by, arguments.since, arguments.until, only, dashes="--")
    for name, verb in {"prune_before": "prunes", "backup": "copies", "restore": "restores"}.items():
        if getattr(arguments, name) is not None and (only or arguments.since or arguments.until):
            raise TallyError(
                f"{flag(name)} {verb} every account's records, and takes no --account, --since or --until."
            )
    with closing(open_database(arguments, creates=arguments.restore is not None)) as database:
        _run(database, arguments, query)
    return 0


def _run(database: Database, arguments: argparse.Namespace, query: reports.Query) -> None:
    if arguments.restore is not None:
        print(*backup.restore(database, Path(arguments.restore)), sep="\n")
    recover(database)
    if arguments.prune_before is not None:
        pruned = storage.prune(database, read_time(arguments.prune_before, "--prune-before"))
        print(f"Deleted {pruned:,} records. Their totals are kept.")
    elif arguments.backup is not None:
        print(f"Copied {backup.save(database, Path(arguments.backup))} to {arguments.backup}.")
    elif arguments.request is not None:
        _print_request(database, arguments)
    elif arguments.restore is None:
        with database.reading() as connection:
            columns = reports.columns(connection, query)
            print_rows(arguments.format, reports.totals(connection, query), columns)


def _print_request(database: Database, arguments: argparse.Namespace) -> None:
    with database.reading() as connection:
        rows = list(map(requests.merged, requests.find(connection, arguments.request, arguments.account)))
    if not rows:
        raise TallyError(
            f"No usage is on record for {arguments.request!r}: it is unknown, was refused, or has not ended."
        )
    if arguments.format == "table":
        for number, row in enumerate(rows):
            print(end="\n" if number else "")
            fields = [{"field": name, "value": None if value is None else str(value)} for name, value in row.items()]
            print_rows("table", fields, ("field", "value"))
    else:
        print_rows(arguments.format, rows, dict.fromkeys(name for row in rows for name in row))
