"""Chat requests over bare sockets. The load generator shares the server's cores, so it parses no JSON."""

import asyncio
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import httptools
import uvloop

_TOKEN = b'"logprob":'  # once for each token, in a chat with logprobs and no alternatives
_MAX_SECONDS = 300


@dataclass
class Reply:
    start: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # of each read that had tokens
    counts: list[int] = field(default_factory=list)  # of the tokens in those reads
    ending: bytes = b""  # the last bytes of the body, which have the usage or the error


def chat_request(key: str, **body: Any) -> bytes:
    data = json.dumps({"model": "ensemble", "ignore_eos": True, "logprobs": True} | body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {key}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


async def send(port: int, requests: Iterable[bytes], connections: int) -> list[Reply]:
    """Each connection takes the next request when its last one is answered. They run on uvloop, in a thread."""
    replies: list[Reply] = []
    waiting = iter(requests)

    async def work() -> None:
        connection = _Connection(waiting, replies)
        await asyncio.get_running_loop().create_connection(lambda: connection, "127.0.0.1", port)
        await connection.closed.wait()

    async def work_together() -> None:
        await asyncio.wait_for(asyncio.gather(*(work() for _ in range(connections))), _MAX_SECONDS)

    await asyncio.to_thread(uvloop.run, work_together())
    return replies


class _Connection(asyncio.Protocol):
    """The parser calls `on_body` and `on_message_complete`."""

    def __init__(self, requests: Iterable[bytes], replies: list[Reply]) -> None:
        self.closed = asyncio.Event()
        self._requests, self._replies = iter(requests), replies
        self._parser = httptools.HttpResponseParser(self)
        self._now = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._ask()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        self._now = time.perf_counter()
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        reply = self._reply
        if count := (reply.ending[1 - len(_TOKEN) :] + body).count(_TOKEN):  # a read may end inside the mark
            if reply.times and reply.times[-1] == self._now:
                reply.counts[-1] += count
            else:
                reply.times.append(self._now)
                reply.counts.append(count)
        reply.ending = (reply.ending + body)[-400:]

    def on_message_complete(self) -> None:
        self._ask()

    def _ask(self) -> None:
        if request := next(self._requests, None):
            self._reply = Reply()
            self._replies.append(self._reply)
            self._transport.write(request)
        else:
            self._transport.close()
