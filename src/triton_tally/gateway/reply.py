"""Sends an answer for as long as somebody wants it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from triton_tally.gateway.errors import as_api_error
from triton_tally.protocol.errors import Unavailable

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """The status waits for the first part, and `parts` is closed when the client hangs up, streamed or not.

    `overdue` completes when the gateway is shutting down and the grace period is over.
    """

    def __init__(self, parts: AsyncGenerator[bytes, None], stream: bool, overdue: "asyncio.Future[None]") -> None:
        super().__init__()
        self._parts = parts
        self._stream = stream
        self._overdue = overdue
        self._opened = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._send_parts(scope, receive, send))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            done, _ = await asyncio.wait({work, hang_up, self._overdue}, return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            hang_up.cancel()
        failure = work.exception() if work in done else Unavailable("The gateway is shutting down")
        if not isinstance(failure, Exception) or hang_up in done:
            return
        error = as_api_error(failure)
        if self._opened:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % error.body()})
        else:
            await error.response()(scope, receive, send)

    async def _send_parts(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            if not self._stream:
                await Response(await anext(parts), media_type="application/json")(scope, receive, send)
                return
            async for part in parts:
                if not self._opened:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    self._opened = True
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
