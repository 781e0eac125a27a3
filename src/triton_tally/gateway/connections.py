"""Limits on connections, which an ASGI application cannot set itself: their number, and how long each may stall."""

import asyncio
import math
import resource
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from msgspec.json import encode
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.request_id import new_request_id
from triton_tally.gateway.openai.errors import error_body

_SLOWEST_BYTES_PER_SECOND = 16_000  # an upload that keeps up this rate may take longer than `stall_seconds`
_OTHER_FILES = 64


def raise_file_limit(max_connections: int) -> int:
    """Raise the soft limit on open files to the hard one, and say how many connections may then be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return min(max_connections, max(soft - _OTHER_FILES, 1))


def limited_protocol(stall_seconds: float, max_connections: int) -> type[asyncio.Protocol]:
    # An ordered set of the connections that wait for a request or the rest of one, the longest waiting first.
    idle: dict[Any, None] = {}

    class StallTimeout(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        """Drops a connection whose request does not arrive, or that takes nothing of its answer, in `stall_seconds`.

        The application sees a hang-up.
        """

        _read_timer: asyncio.TimerHandle | None = None
        _write_timer: asyncio.TimerHandle | None = None
        _received_bytes = 0  # of the request, since the read timer was last set

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            if len(self.connections) > max_connections:
                # Idle connections make way, so that they cannot lock out a client that has a request.
                message = f"The gateway must have at most {max_connections} connections (max_connections)"
                dropped = next(iter(idle), self)
                dropped._refuse(ApiError(503, f"{message}: try again later", code="unavailable"))
                if dropped is self:
                    return
            self._await_request(stall_seconds)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._received_bytes += len(data)
            if self.cycle and not (self.cycle.more_body or self.cycle.response_complete):
                self._stop_awaiting_request()
            elif not self._read_timer and not self.transport.is_closing():
                self._await_request(stall_seconds)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and not self.transport.is_closing():
                idle[self] = None  # uvicorn's keep-alive timer runs until the next request begins

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch_writing(math.inf)

        def resume_writing(self) -> None:
            self._stop_watching_writing()
            super().resume_writing()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_awaiting_request()
            self._stop_watching_writing()
            super().connection_lost(error)

        def send_400_response(self, msg: str) -> None:
            self._refuse(ApiError(400, msg))

        def _await_request(self, seconds: float) -> None:
            idle[self] = None
            self._read_timer = self.loop.call_later(seconds, self._check_request)

        def _check_request(self) -> None:
            earned, self._received_bytes = self._received_bytes / _SLOWEST_BYTES_PER_SECOND, 0
            if earned >= 1:
                self._await_request(min(earned, stall_seconds))
            else:
                self._refuse(ApiError(408, f"The request must arrive within {stall_seconds:g} s (stall_seconds)"))

        def _stop_awaiting_request(self) -> None:
            idle.pop(self, None)
            if self._read_timer:
                self._read_timer.cancel()
            self._read_timer, self._received_bytes = None, 0

        def _watch_writing(self, unsent_before: float) -> None:
            if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
                self._write_timer = self.loop.call_later(stall_seconds, self._watch_writing, unsent)
            else:
                self.transport.abort()  # closing would wait for the unread bytes to be sent

        def _stop_watching_writing(self) -> None:
            if self._write_timer:
                self._write_timer.cancel()

        def _refuse(self, error: ApiError) -> None:
            """Answer in place of the application, and close."""
            self._stop_awaiting_request()
            self.connections.discard(self)
            if self.transport.is_closing():
                return
            body = encode(error_body(error))
            headers = error.headers | {"content-type": "application/json", "content-length": str(len(body))}
            headers |= {"x-request-id": new_request_id(), "connection": "close"}
            lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}", *map(": ".join, headers.items())]
            self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
            self.transport.close()

    return StallTimeout
