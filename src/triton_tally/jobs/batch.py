"""Sending a batch's lines, several at a time."""

import asyncio
from collections.abc import Callable, Iterable

from triton_tally.jobs.batch_input import Line
from triton_tally.jobs.batch_output import Response, Result
from triton_tally.jobs.connection import Connection, Count
from triton_tally.runtime.errors import TallyError


class BatchRun:
    def __init__(
        self, connection: Connection, lines: Iterable[Line], save: Callable[[Result], None], count_sent: Count
    ) -> None:
        self._connection = connection
        self._lines = iter(lines)
        self._save, self._count_sent = save, count_sent
        self._failure: TallyError | None = None

    async def run(self, concurrency: int) -> None:
        """A failure that would hit every line is raised, but only after the open requests' answers are saved."""
        await asyncio.gather(*(self._work() for _ in range(concurrency)))
        if self._failure:
            raise self._failure

    def drain(self) -> None:
        """Start no more lines."""
        self._lines = iter(())

    async def _work(self) -> None:
        try:
            while line := next(self._lines, None):
                self._save(await self._result(line))
        except TallyError as failure:
            self._failure = self._failure or failure
            self.drain()

    async def _result(self, line: Line) -> Result:
        response, error = None, {"code": "invalid_line", "message": line.fault}
        if not line.fault:
            answer = await self._connection.post(line.url, line.body, self._count_sent)
            response = Response(answer.status, answer.headers.get("x-request-id"), answer.body)
            if answer.status == 200:
                return Result(line.id, line.custom_id, response, None)
            error = answer.error
        return Result(line.id, line.custom_id, response, error | {"message": f"Line {line.number}: {error['message']}"})
