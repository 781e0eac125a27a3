"""Sending a batch's lines, several at a time."""

import asyncio
from collections.abc import Callable, Iterator

from triton_tally.jobs.batch_input import Line
from triton_tally.jobs.batch_output import Output, Response, Result
from triton_tally.jobs.connection import Connection
from triton_tally.runtime.errors import TallyError


async def send_lines(
    connection: Connection, lines: Iterator[Line], output: Output, concurrency: int, advance: Callable[[], object]
) -> None:
    """A failure that would hit every line is raised, but only after the open requests' answers are saved."""
    failures: list[TallyError] = []

    async def work() -> None:
        try:
            while not failures and (line := next(lines, None)):
                output.write(await _result(connection, line, output))
                advance()
        except TallyError as failure:
            failures.append(failure)

    await asyncio.gather(*(work() for _ in range(concurrency)))
    if failures:
        raise failures[0]


async def _result(connection: Connection, line: Line, output: Output) -> Result:
    response, error = None, {"code": "invalid_line", "message": line.fault}
    if not line.fault:
        answer = await connection.request(line.url, line.body, output.count_sent)
        response = Response(answer.status, answer.headers.get("x-request-id"), answer.body)
        if answer.status == 200:
            return Result(line.id, line.custom_id, response, None)
        error = answer.error
    return Result(line.id, line.custom_id, response, error | {"message": f"Line {line.number}: {error['message']}"})
