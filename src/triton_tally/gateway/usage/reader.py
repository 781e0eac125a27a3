"""What the routes for reports share: their query parameters, whose usage a caller may see, and threads to run on."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response
from sqlalchemy import Connection

from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.reply import json_response
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.usage import requests
from triton_tally.usage.database import Database, DatabaseAway
from triton_tally.usage.durable_recorder import FLUSH_SECONDS
from triton_tally.usage.record import Record

T = TypeVar("T")

NOT_STORED = {"cache-control": "no-store"}  # or a browser could show one key's figures to the next
_RECORD_LAG_SECONDS = 2 * FLUSH_SECONDS
_LOOKUP_SECONDS = 3.0  # a proxy asks right after its stream was cut, when the record is still on its way
_LOOKUP_PAUSE_SECONDS = 0.1


class Reader:
    """Runs reports on threads of its own, so that a long one holds up neither streams nor keys."""

    def __init__(self, database: Database, sees_all_requests: bool) -> None:
        self._database, self._sees_all_requests = database, sees_all_requests
        self._threads = ThreadPoolExecutor(2, "reports")
        self._last_request = -math.inf

    def note_request(self) -> None:
        """A request has just ended. Reports now wait for its record, so that a client reads its own writes."""
        self._last_request = time.monotonic()

    async def read(self, report: Callable[[Connection], T]) -> T:
        def run(database: Database) -> T:
            with database.reading() as connection:
                return report(connection)

        return await self.run(run)

    async def find_request(self, any_id: str, account: str | None) -> list[list[Record]]:
        """As `requests.find`, but it waits a while for records that are missing."""
        deadline = time.monotonic() + _LOOKUP_SECONDS
        while True:
            found = await self.read(lambda connection: requests.find(connection, any_id, account))
            if (found and len(found[0]) >= found[0][0].parts) or time.monotonic() > deadline:
                return found
            await asyncio.sleep(_LOOKUP_PAUSE_SECONDS)

    async def run(self, job: Callable[[Database], T]) -> T:
        """For a report that needs several transactions."""
        if not self._sees_all_requests:
            self.note_request()  # one may just have ended at another worker
        await asyncio.sleep(max(self._last_request + _RECORD_LAG_SECONDS - time.monotonic(), 0))
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job, self._database)
        except DatabaseAway:  # its message has the database's address, which is for the log
            raise DatabaseAway("Usage cannot be reported while the usage database is away") from None


def visible_account(request: Request) -> str | None:
    """The only account whose usage the caller may see, or None for all."""
    key = request.state.key
    return key.account if key and not key.admin else None


def chosen_account(request: Request) -> str | None:
    """The query parameter `account`, which for a caller that sees only its own may be left out."""
    own, given = visible_account(request), request.query_params.get("account") or None
    if own is not None and given not in (None, own):
        raise ApiError(
            403, f"This key sees only the account {own}, got {given!r:.200}", "account", "account_not_allowed"
        )
    return own or given


def private_json(payload: object) -> Response:
    return json_response(payload, headers=NOT_STORED)


def whole_number(request: Request, name: str, default: int | None, low: int, high: int) -> int:
    """A query parameter. Without a default it is required."""
    if (text := request.query_params.get(name)) is None:
        if default is None:
            raise InvalidRequest(f"{name} is required", name)
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20 and low <= int(text) <= high):
        raise refuse(name, f"must be a whole number from {low} to {high}", text)
    return int(text)
