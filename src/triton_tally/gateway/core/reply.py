"""Sends an answer, and stops its work at a hang-up, the deadline, a shutdown or the model's failure."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from triton_tally.gateway.core.access import Access
from triton_tally.gateway.core.course import course_of
from triton_tally.gateway.core.errors import ApiError, as_api_error
from triton_tally.gateway.core.plan import Exchange
from triton_tally.gateway.core.waiting import hang_up_of
from triton_tally.protocol.errors import DeadlineExceeded

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DEADLINE_MARGIN_SECONDS = 1  # so that a healthy server ends the request first, after its last tokens


@dataclass(frozen=True)
class Cutoffs:
    """When the gateway ends a request, even if Triton hangs."""

    interruption: "asyncio.Future[Exception]"  # completes when the grace period is over, or the model fails
    deadline_seconds: float  # 0 is no limit


class Reply(Response):
    """The status waits for the first part, and `parts` is closed when the client hangs up, streamed or not.

    A stream of server-sent events has `error_events`, which writes the events that end it after a failure.
    """

    def __init__(
        self,
        access: Access,
        exchange: Exchange,
        parts: AsyncGenerator[bytes, None],
        cutoffs: Cutoffs,
        error_events: Callable[[ApiError], bytes] | None = None,
    ) -> None:
        super().__init__()
        self._access, self._exchange = access, exchange
        self._parts = parts
        self._cutoffs = cutoffs
        self._error_events = error_events
        self._opened = self._is_whole = False
        self._unsent = b""  # the part that waits for a slow client. A `send` that is cancelled has written nothing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as admission:

            async def work() -> None:
                await admission.enter_async_context(self._access.admitted(self._exchange))
                await self._send_parts(scope, receive, send)
                self._is_whole = True

            error = await self._supervise(asyncio.create_task(work()), receive)
        if course := course_of(scope):
            course.exchange, course.client_left = self._exchange, not (error or self._is_whole)
            if error:
                course.fail(error)
        if error and not self._opened:
            try:
                raise error
            finally:
                del error  # or this frame and the traceback are a reference cycle, holding the request's body
        if error and self._error_events:
            await send({"type": "http.response.body", "body": self._unsent + self._error_events(error)})
        # JSON that has begun is left unfinished, and uvicorn closes the connection.

    async def _supervise(self, work: "asyncio.Task[None]", receive: Receive) -> ApiError | None:
        """Returns once `work` has ended or been ended, with the error for a client that is still there."""
        interruption, deadline = self._cutoffs.interruption, self._cutoffs.deadline_seconds
        hang_up: asyncio.Future[Any] = asyncio.create_task(hang_up_of(receive))
        try:
            timeout = deadline + _DEADLINE_MARGIN_SECONDS if deadline else None
            endings: set[asyncio.Future] = {work, hang_up, interruption}
            done, _ = await asyncio.wait(endings, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if done.isdisjoint({work, hang_up}):
                self._exchange.cutoff = interruption.result() if done else DeadlineExceeded.after(deadline)
        finally:
            work.cancel()
            hang_up.cancel()
            if not work.done():
                await asyncio.wait({work})
        failure = self._exchange.cutoff if work.cancelled() else work.exception()
        if not isinstance(failure, Exception):
            return None
        error = None if hang_up in done else as_api_error(failure)
        failure.__traceback__ = None  # the work keeps its failure, so this is a reference cycle too
        return error

    async def _send_parts(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            opening = await anext(parts)
            if not self._error_events:
                if (more := await anext(parts, None)) is None:
                    await Response(opening, media_type="application/json")(scope, receive, send)
                    return
                opening += more
            headers = _STREAM_HEADERS if self._error_events else _JSON_HEADERS
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._opened = True
            if course := course_of(scope):
                course.open()
            await self._send_part(send, opening)
            async for part in parts:
                await self._send_part(send, part)
        await send({"type": "http.response.body", "body": b""})

    async def _send_part(self, send: Send, part: bytes) -> None:
        self._unsent = part
        await send({"type": "http.response.body", "body": part, "more_body": True})
        self._unsent = b""


def json_response(payload: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(payload), status, headers, "application/json")
