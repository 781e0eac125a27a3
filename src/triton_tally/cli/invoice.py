"""`tally invoice`."""

import argparse
import json
import re
from contextlib import closing
from decimal import Decimal

from triton_tally.cli.database import add_database, add_format, open_database, print_rows, recover
from triton_tally.cli.options import warn
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import suggestion
from triton_tally.usage import accounts, reports
from triton_tally.usage.prices import from_units, units
from triton_tally.usage.times import now_ms, period_around, read_time

_COLUMNS = ("model", "adapter", "token_type", "tokens", "unit_price", "amount")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("account", metavar="ACCOUNT")
    parser.add_argument("--month", required=True, metavar="YYYY-MM", help="in UTC")
    add_format(parser)
    add_database(parser)


def run(arguments: argparse.Namespace) -> int:
    account, month = arguments.account, arguments.month
    if not re.fullmatch(r"[2-8][0-9]{3}-(0[1-9]|1[0-2])", month):
        raise TallyError(f"--month must be a month such as 2026-12, got {month!r}.")
    since, until = period_around(read_time(month, "--month"), "month")
    with closing(open_database(arguments)) as database:
        recover(database)
        with database.reading() as connection:
            if account not in (known := accounts.account_names(connection)):
                raise TallyError(f"No key and no usage has the account {account!r}.{suggestion(account, known)}")
            query = reports.Query(("model", "adapter"), since, until, {"account": [account]})
            lines = list(reports.charges(connection, query))
    total = from_units(sum(units(Decimal(line["amount"] or 0)) for line in lines))
    if unpriced := sum(line["tokens"] for line in lines if line["amount"] is None):
        warn(f"{unpriced:,} tokens were recorded without prices, and the total leaves them out.")
    if now_ms() < until:
        warn(f"{month} is not over, so this invoice may still grow.")
    if arguments.format == "json":
        print(json.dumps({"account": account, "month": month, "lines": lines, "total": total}, indent=1))
    else:  # a spreadsheet's sum of the amounts must not count a total as well
        last = [{"model": "total", "amount": total}] if arguments.format == "table" else []
        print_rows(arguments.format, lines + last, _COLUMNS)
    return 0
