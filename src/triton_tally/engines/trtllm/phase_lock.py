"""Keeping the scoring of prompts and generation out of each other's batches, where the whole-batch hook is missing.

When any request asks the PyTorch backend for context logits, each prompt has a row for every token. Its logits
processors and its own sampler then read the wrong rows. The hook mends that, and without it the two take turns.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class PhaseLock:
    """Any number of one kind at a time, and the kinds in turn, so that neither starves."""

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
