"""`tally keys create`, `list`, `revoke` and `reset`."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection

from triton_tally.cli.database import add_database, add_format, open_database, print_rows
from triton_tally.cli.options import add_number, say, warn
from triton_tally.protocol.billing import MAX_NAME_CHARS
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import flag
from triton_tally.usage import keys
from triton_tally.usage.database import Database, DatabaseAway
from triton_tally.usage.reservations import spent_tokens
from triton_tally.usage.times import iso_time, now_ms, read_time

_LIMITS = {
    "budget_tokens": "prompt and completion tokens in each --budget-period",
    "rpm": "requests a minute",
    "tpm": "tokens a minute",
    "max_parallel": "open requests",
}
_COLUMNS = (
    *("id", "account", "status", "admin", "budget_tokens", "budget_period", "spent_tokens"),
    *("rpm", "tpm", "max_parallel", "models", "created", "expires"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    create = actions.add_parser("create", help="make a key, and print it once")
    create.add_argument("account", metavar="ACCOUNT", help="whom its usage is billed to")
    create.add_argument("--admin", action="store_true", help="it sees every account's usage")
    for name, text in _LIMITS.items():
        add_number(create, flag(name), text, most=10**18)
    create.add_argument("--budget-period", choices=["day", "month", "total"], help="in UTC (total)")
    create.add_argument("--models", metavar="A,B", help="the models and adapters that it may use; by default all")
    create.add_argument("--expires", metavar="DATE", help="from this date or time on, in UTC, it is refused")
    add_format(listing := actions.add_parser("list", help="show all keys, without their secrets"))
    revoke = actions.add_parser("revoke", help="refuse a key from now on")
    revoke.add_argument("key_id", metavar="KEY_ID", help="as `tally keys list` shows it")
    reset = actions.add_parser("reset", help="revoke every key, and serve without keys again")
    reset.add_argument("--yes", action="store_true", help="do not ask for a confirmation")
    for action in (create, listing, revoke, reset):
        add_database(action)


def run(arguments: argparse.Namespace) -> int:
    {"create": _create, "list": _list, "revoke": _revoke, "reset": _reset}[arguments.action](arguments)
    return 0


def _create(arguments: argparse.Namespace) -> None:
    account, options = arguments.account, _options(arguments)
    if not (0 < len(account) <= MAX_NAME_CHARS and account.isprintable() and account == account.strip()):
        rule = f"must have from 1 to {MAX_NAME_CHARS} printable characters, with no space at either end"
        raise TallyError(f"ACCOUNT {rule}, got {account[:200]!r}.")
    with _changing(open_database(arguments, creates=True)) as (connection, copy):
        is_first = not copy.by_digest
        key, secret = keys.create_key(connection, account, **options)
    if is_first:
        time.sleep(keys.SERVER_REFRESH_SECONDS + keys.REFRESH_SECONDS)
    print(secret)
    say(f"Made {key.id} for {account}. The key is not shown again.")
    if is_first:
        say("From now on the gateway demands a key.")


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in _LIMITS}
    if arguments.budget_period and arguments.budget_tokens is None:
        raise TallyError("--budget-period needs --budget-tokens.")
    models = tuple(filter(None, map(str.strip, (arguments.models or "").split(","))))
    if arguments.models is not None and not models:  # most likely an unset shell variable, which must not allow all
        raise TallyError(f"--models must name at least one model, got {arguments.models!r}.")
    expires = None if arguments.expires is None else read_time(arguments.expires, "--expires")
    if expires is not None and expires <= now_ms():
        warn(f"--expires {arguments.expires} has passed, so the key will be refused.")
    period = arguments.budget_period or "total"
    return options | {"admin": arguments.admin, "budget_period": period, "models": models, "expires": expires}


def _list(arguments: argparse.Namespace) -> None:
    now = now_ms()
    with open_database(arguments).reading() as connection:
        rows = [_row(key, spent_tokens(connection, key, now), now) for key in keys.all_keys(connection)]
    print_rows(arguments.format, rows, _COLUMNS)


def _row(key: keys.Key, spent: int, now: int) -> dict[str, Any]:
    return {name: getattr(key, name) for name in ("id", "account", "admin", *_LIMITS)} | {
        "status": key.status(now),
        "budget_period": None if key.budget_tokens is None else key.budget_period,
        "spent_tokens": spent,
        "models": ",".join(key.models),
        "created": iso_time(key.created),
        "expires": None if key.expires is None else iso_time(key.expires),
    }


def _revoke(arguments: argparse.Namespace) -> None:
    key_id = arguments.key_id
    with _changing(open_database(arguments)) as (connection, _):
        if not (key_id.isprintable() and keys.revoke_key(connection, key_id)):
            shown = "such an id" if key_id.startswith("sk-") else f"the id {key_id[:200]!r}"  # never echo a secret
            raise TallyError(f"No key has {shown}: see `tally keys list`.")
    print(f"Revoked {key_id}.")


def _reset(arguments: argparse.Namespace) -> None:
    database = open_database(arguments)
    if not arguments.yes:
        question = f"Revoke every key in {database.name}, and let anyone use its gateways? Type yes: "
        print(question, end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise TallyError("Nothing was changed: type yes, or pass --yes.")
    with _changing(database) as (connection, copy):
        keys.reset_keys(connection, (copy.by_digest or {}).values())
    print("Revoked every key. Gateways serve without one, unless they have --api-key or --require-keys.")


@contextmanager
def _changing(database: Database) -> Iterator[tuple[Connection, keys.KeyCopy]]:
    """A transaction, with the keys from before it. It is left once the gateways go by the change."""
    (copy := keys.KeyCopy(database)).refresh()
    with database.writing() as connection:
        yield connection, copy
    with suppress(DatabaseAway):  # the change is made, and a new secret must still be shown
        copy.refresh()
    time.sleep(keys.REFRESH_SECONDS)
