"""Sends an answer for as long as somebody wants it, and no longer than it may take."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from triton_tally.gateway.core.errors import as_api_error
from triton_tally.protocol.errors import DeadlineExceeded, Unavailable

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DEADLINE_MARGIN_SECONDS = 1  # a server that is well ends the request itself first, behind its last tokens


@dataclass(frozen=True)
class Cutoffs:
    """When the gateway ends a request, even if Triton hangs."""

    shutdown: "asyncio.Future[None]"  # completes when the grace period is over
    deadline_seconds: float  # 0 is no limit


class Reply(Response):
    """The status waits for the first part, and `parts` is closed when the client hangs up, streamed or not.

    With `unsent_events` the parts are server-sent events, and that gives those which go before an error event.
    """

    def __init__(
        self, parts: AsyncGenerator[bytes, None], cutoffs: Cutoffs, unsent_events: Callable[[], bytes] | None = None
    ) -> None:
        super().__init__()
        self._parts = parts
        self._cutoffs = cutoffs
        self._unsent_events = unsent_events
        self._opened = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shutdown, deadline = self._cutoffs.shutdown, self._cutoffs.deadline_seconds
        work = asyncio.create_task(self._send_parts(scope, receive, send))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            timeout = deadline + _DEADLINE_MARGIN_SECONDS if deadline else None
            done, _ = await asyncio.wait(
                {work, hang_up, shutdown}, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            work.cancel()
            hang_up.cancel()
        cutoff = Unavailable("The gateway is shutting down") if done else DeadlineExceeded.after(deadline)
        failure = work.exception() if work in done else cutoff
        if not isinstance(failure, Exception) or hang_up in done:
            return
        error = as_api_error(failure)
        if not self._opened:
            await error.response()(scope, receive, send)
        elif self._unsent_events:
            await send({"type": "http.response.body", "body": self._unsent_events() + b"data: %b\n\n" % error.body()})
        # JSON that has begun is left unfinished, and uvicorn closes the connection.

    async def _send_parts(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            opening = await anext(parts)
            if not self._unsent_events:
                if (more := await anext(parts, None)) is None:
                    await Response(opening, media_type="application/json")(scope, receive, send)
                    return
                opening += more
            headers = _STREAM_HEADERS if self._unsent_events else _JSON_HEADERS
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._opened = True
            await send({"type": "http.response.body", "body": opening, "more_body": True})
            async for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
