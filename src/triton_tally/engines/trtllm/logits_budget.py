"""One limit on the logits that all the prompts being scored make the library hold."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class LogitsBudget:
    """A weighted semaphore over rows of logits. It is first come, first served, so a long prompt does not starve."""

    def __init__(self, rows: int) -> None:
        self._free = rows
        self._queue, self._released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def take(self, rows: int) -> AsyncIterator[None]:
        async with self._queue:
            while self._free < rows:
                self._released.clear()
                await self._released.wait()
            self._free -= rows
        try:
            yield
        finally:
            self._free += rows
            self._released.set()
