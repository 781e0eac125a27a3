"""Runs reports on threads of their own, so that a long one holds up neither streams nor keys."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import Connection

from triton_tally.usage.database import Database, DatabaseAway
from triton_tally.usage.durable_recorder import FLUSH_SECONDS

T = TypeVar("T")

_RECORD_LAG_SECONDS = 2 * FLUSH_SECONDS


class Reader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._threads = ThreadPoolExecutor(2, "reports")
        self._last_request = -math.inf

    def note_request(self) -> None:
        """A request has just ended. Reports now wait for its record, so that a client reads its own writes."""
        self._last_request = time.monotonic()

    async def read(self, report: Callable[[Connection], T]) -> T:
        def run() -> T:
            with self._database.reading() as connection:
                return report(connection)

        await asyncio.sleep(max(self._last_request + _RECORD_LAG_SECONDS - time.monotonic(), 0))
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, run)
        except DatabaseAway:  # its message has the database's address, which is for the log
            raise DatabaseAway("Usage cannot be reported while the usage database is away") from None
