"""`tally batch`."""

import argparse
import asyncio
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

from triton_tally.cli.job import add_job_arguments, connection_from, progress_bar
from triton_tally.jobs.batch import BatchRun
from triton_tally.jobs.batch_input import PendingLines
from triton_tally.jobs.batch_output import Output, Result, Totals

_SOME_FAILED, _INTERRUPTED = 3, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.jsonl", help="lines with custom_id, method, url and body")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="if it exists, the run resumes from it"
    )
    parser.add_argument(
        "--retry-failed", action="store_true", help="send the lines that failed in an earlier run again"
    )
    add_job_arguments(parser, concurrency=32)


def run(arguments: argparse.Namespace) -> int:
    with closing(PendingLines(arguments.input)) as pending, closing(Output(arguments.output)) as output:
        output.resume(pending, retry_failed=arguments.retry_failed)
        totals = output.totals
        if totals.done:
            print(f"{arguments.output} has {totals.done:,} of {pending.total:,} results already.", file=sys.stderr)
        try:
            if totals.done < pending.total:
                asyncio.run(_send(arguments, pending, output))
        finally:
            if totals.done:
                _report(totals, pending.total)
    if totals.done < pending.total:
        return _INTERRUPTED
    return _SOME_FAILED if totals.failed else 0


async def _send(arguments: argparse.Namespace, pending: PendingLines, output: Output) -> None:
    totals = output.totals
    async with connection_from(arguments) as connection:
        with progress_bar("lines", pending.total, totals.done) as show:

            def save(result: Result) -> None:
                output.write(result)
                show(
                    totals.done, f"{totals.failed:,} failed, {totals.prompt_tokens + totals.completion_tokens:,} tokens"
                )

            await _run_until_interrupted(BatchRun(connection, pending, save, output.count_sent), arguments.concurrency)


async def _run_until_interrupted(batch: BatchRun, concurrency: int) -> None:
    """The first signal lets the open requests finish, since they are billed. The second drops them."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(batch.run(concurrency))
    signals = (signal.SIGINT, signal.SIGTERM)

    def drain() -> None:
        print("Waiting for the open requests. Press Ctrl+C again to drop them.", file=sys.stderr)
        batch.drain()
        for number in signals:
            loop.add_signal_handler(number, task.cancel)

    for number in signals:
        loop.add_signal_handler(number, drain)
    with suppress(asyncio.CancelledError):
        await task


def _report(totals: Totals, total: int) -> None:
    for message in totals.first_errors:
        print(message, file=sys.stderr)
    if unshown := totals.failed - len(totals.first_errors):
        print(f"The output has {unshown:,} more errors.", file=sys.stderr)
    left = f", {total - totals.done:,} left: run the same command again to resume" if totals.done < total else ""
    print(f"{totals.succeeded:,} succeeded, {totals.failed:,} failed{left}")
    print(
        f"{totals.prompt_tokens:,} prompt tokens ({totals.cached_tokens:,} cached), "
        f"{totals.completion_tokens:,} completion tokens ({totals.reasoning_tokens:,} reasoning)"
    )
    if totals.repeated:
        print(
            f"{totals.repeated:,} ran again, because an earlier run ended while they were open. "
            "The server also bills their first attempts, which these figures leave out."
        )
