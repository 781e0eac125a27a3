"""What `tally batch` and `tally score` share: the flags that reach a gateway, and the progress bar."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

from rich import progress
from rich.console import Console

from triton_tally.cli.options import add_api_key, api_key_from
from triton_tally.jobs.connection import Connection, connect

_LOG_SECONDS = 30


def add_job_arguments(parser: argparse.ArgumentParser, concurrency: int) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:9000", help="the gateway's address (%(default)s)")
    add_api_key(parser)
    parser.add_argument(
        "--concurrency", type=at_least(1), default=concurrency, metavar="N", help="requests at once (%(default)s)"
    )
    parser.add_argument(
        "--wait-seconds",
        type=at_least(0),
        default=120,
        metavar="N",
        help="how long to wait for a server that goes away during the run (%(default)s)",
    )


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def connection_from(arguments: argparse.Namespace) -> AbstractAsyncContextManager[Connection]:
    return connect(arguments.url, api_key_from(arguments), arguments.wait_seconds)


@contextmanager
def progress_bar(unit: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """A function that takes how much is done, and a note. A log gets a line now and then in place of the bar."""
    console, logged = Console(stderr=True), time.monotonic()
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(f"{unit}, {{task.description}}", markup=False),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=total, completed=done)

        def show(done: int, note: str) -> None:
            nonlocal logged
            bar.update(task, completed=done, description=note)
            if bar.disable and time.monotonic() - logged >= _LOG_SECONDS:
                logged = time.monotonic()
                print(f"{done}/{total} {unit}, {note}", file=sys.stderr)

        yield show
