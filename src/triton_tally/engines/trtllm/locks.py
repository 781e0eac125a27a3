"""What a call to the library waits for: memory for its prompt's logits, and the turn of its kind."""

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


class PhaseLock:
    """Any number of calls of one kind at a time, and the kinds in turn, so that neither starves.

    When any request asks the PyTorch backend for context logits, each prompt has a row for every token. Its logits
    processors and its own sampler then read the wrong rows. The whole-batch hook mends that. Without it, scoring and
    generation take turns.
    """

    def __init__(self) -> None:
        self._kind = ""
        self._inside: set[asyncio.Event] = set()
        self.waiting: dict[asyncio.Event, str] = {}

    @asynccontextmanager
    async def take(self, kind: str) -> AsyncIterator[None]:
        admitted = asyncio.Event()
        self.waiting[admitted] = kind
        self._admit()
        try:
            await admitted.wait()
            yield
        finally:
            self._inside.discard(admitted)
            self.waiting.pop(admitted, None)
            self._admit()

    def _admit(self) -> None:
        first = next(iter(self.waiting.values()), None)
        if first is None or (self._inside and first != self._kind):
            return
        self._kind = first
        for admitted in [admitted for admitted, kind in self.waiting.items() if kind == first]:
            del self.waiting[admitted]
            self._inside.add(admitted)
            admitted.set()
