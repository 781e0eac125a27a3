"""Runs the application under uvicorn: the port, readers that stop reading, and shutdown."""

import asyncio
import errno
import gc
import math
import signal
import socket

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from triton_tally.client import Client
from triton_tally.gateway.app import make_app
from triton_tally.gateway.routes import Routes
from triton_tally.protocol.errors import TallyError
from triton_tally.settings import Settings

# Longer than clients and load balancers keep an idle connection, so that they close it, and not mid-request.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TallyError(f"Port {port} is in use: choose another with --openai-port.") from None
        raise TallyError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Connections inherit this. Without it a token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(listener: socket.socket, url: str, settings: Settings, api_key: str) -> None:
    """Returns after SIGTERM, once the open requests have ended."""
    client = Client(url)
    routes = Routes(client, settings)
    config = uvicorn.Config(
        make_app(routes, api_key),
        http=_stall_timeout_protocol(settings.stall_seconds),
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.grace_seconds) + 1,  # time to send the error events
    )
    server = _Server(config, routes, settings.grace_seconds)
    # uvicorn raises the signal again when it is done, which would turn a clean exit into a death.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # Each alternative is a short-lived list, so by default the collector would run several times a response.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        await server.serve([listener])
    finally:
        await client.close()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, routes: Routes, grace_seconds: float) -> None:
        super().__init__(config)
        self._routes = routes
        self._grace_seconds = grace_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace_seconds, self._routes.end_open_requests)
        await super().shutdown(sockets)


def _stall_timeout_protocol(stall_seconds: float) -> type[asyncio.Protocol]:
    class StallTimeout(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        """Drops a connection that takes nothing for `stall_seconds`. The application sees a hang-up.

        An ASGI application cannot do this itself: closing waits for the unread bytes to be sent.
        """

        _timer: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch(math.inf)

        def resume_writing(self) -> None:
            self._relax()
            super().resume_writing()

        def connection_lost(self, error: Exception | None) -> None:
            self._relax()
            super().connection_lost(error)

        def _watch(self, unsent_before: float) -> None:
            if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
                self._timer = asyncio.get_running_loop().call_later(stall_seconds, self._watch, unsent)
            else:
                self.transport.abort()

        def _relax(self) -> None:
            if self._timer:
                self._timer.cancel()

    return StallTimeout
