"""The gateway's end of a channel: requests go in, and each one's rows come out. See `protocol/channel.py`."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Any

from msgspec.msgpack import decode

from triton_tally.gateway.upstream.client import Client, exhaust, packed_inputs
from triton_tally.gateway.upstream.discovery import Target
from triton_tally.protocol import channel as limits
from triton_tally.protocol.billing import error_billing
from triton_tally.protocol.channel import PackedInputs, Row, Rows, Submission, packed_size
from triton_tally.protocol.errors import Deferred, RequestError, Unavailable, as_request_error, from_tagged
from triton_tally.protocol.messages import Cancel, Receipt
from triton_tally.protocol.model_names import ModelNames
from triton_tally.protocol.tensors import CHANNEL

Listener = Callable[[Row], None]
"""Takes a request's rows, on the event loop. It must not raise."""

_Request = tuple[int, PackedInputs]

_TICK_SECONDS = 0.5
_IDLE_TICKS = 3  # Triton neither unloads a model nor shuts down while a channel to it is open
_GATHER_SECONDS = 0.05  # the longest that requests wait for the submission before theirs
_CLOSE_SECONDS = 1
# Triton 2.51's gRPC server keeps every response of a request until that ends. So after this much, another takes over.
_RENEWAL_BYTES = 1 << 20
_BYTES_PER_RESPONSE = 2 << 10


class Channel:
    """Once it is closed it takes no more requests, and `Channels` opens another."""

    def __init__(self, client: Client, step: str) -> None:
        """`step` is the name of the `tensorrt_llm` model of the client's ensemble."""
        self._client, self._step, self._name = client, step, secrets.token_bytes(limits.NAME_BYTES)
        self.is_closed = False
        self._listeners: dict[int, Listener] = {}
        self._shared: dict[int, PackedInputs] = {}  # the small requests, which preprocessing may defer
        self._alone: dict[int, object] = {}  # the groups of those that are in preprocessing by themselves
        self._numbers = count()
        self._waiting: deque[_Request] = deque()
        self._news, self._opened = asyncio.Event(), asyncio.Event()
        self._idle_ticks = self._silent_ticks = 0
        self.tasks: set[asyncio.Task[None]] = set()
        self._start(self._feed())
        self._start(self._watch())

    def submit(self, inputs: Mapping[str, Any], listener: Listener) -> Callable[[], object]:
        """Returns the function to call when no more rows are wanted. That does not cancel the request."""
        request = (number := next(self._numbers)), packed_inputs(inputs)
        self._listeners[number], self._idle_ticks = listener, 0
        if packed_size(request[1]) > limits.SMALL_REQUEST_BYTES:
            self._start(self._send([request]))
        else:
            self._shared[number] = request[1]
            self._waiting.append(request)
            self._news.set()
        return partial(self._forget, number)

    def is_preparing(self, group: str) -> bool:
        """Whether preprocessing may be busy with the group for long. It soon gives up a request that has company."""
        return [group.encode()] in self._alone.values()

    def close(self) -> None:
        """The server answers with a last frame."""
        if not self.is_closed:
            self.is_closed = True
            self._start(self._client.tell(self._step, Receipt(self._name, closes=True)))

    def abort(self, error: RequestError) -> None:
        """End every request in the error. The server learns of it from its next frame, and ends them too."""
        self.is_closed = True
        for task in self.tasks:
            task.cancel()
        while self._listeners:
            self._listeners.popitem()[1]({"error": error.tagged()})

    def _forget(self, number: int) -> None:
        self._listeners.pop(number, None)
        self._shared.pop(number, None)

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self.tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.abort(as_request_error(error))

    async def _feed(self) -> None:
        """The requests that come during one round trip share the next, as in a group commit."""
        self._start(self._read(Submission(self._name, "open", self._take_waiting())))
        await self._opened.wait()
        while await self._news.wait():
            self._news.clear()
            while self._waiting:
                await asyncio.wait({self._start(self._send(self._take_waiting()))}, timeout=_GATHER_SECONDS)

    def _take_waiting(self) -> list[_Request]:
        taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), limits.MOST_REQUESTS))]
        return [request for request in taken if request[0] in self._listeners]

    async def _send(self, requests: list[_Request]) -> None:
        await self._opened.wait()
        if not (requests := [request for request in requests if request[0] in self._listeners]):
            return
        first, inputs = requests[0]
        if len(requests) == 1:
            self._alone[first] = inputs.get("request_group")
        try:
            await exhaust(self._client.submit(Submission(self._name, "feed", requests)))
        except RequestError as error:
            if error.field == CHANNEL.name and isinstance(error, Unavailable):  # the server no longer knows it
                raise
            for number, _ in requests:
                if listener := self._listeners.pop(number, None):
                    listener({"error": error.tagged()})
        finally:
            self._alone.pop(first, None)

    async def _read(self, submission: Submission, before: "asyncio.Task[None] | None" = None) -> None:
        """`before` reads the request that this one takes over from."""
        room, is_renewed = _RENEWAL_BYTES, False
        async with aclosing(self._client.submit(submission)) as messages:
            async for message in messages:
                if before:
                    await before  # which raises if it has lost frames
                    before = None
                self._take_frame(packed := message.raw_output_contents[0])
                room -= len(packed) + _BYTES_PER_RESPONSE
                if room < 0 and not (is_renewed or self.is_closed):
                    is_renewed = True
                    self._start(self._read(Submission(self._name, "renew", []), asyncio.current_task()))
        if not is_renewed:
            raise Unavailable(f"Triton at {self._client.url} closed the stream before the generation ended")

    def _take_frame(self, packed: bytes) -> None:
        frame = decode(packed, type=Rows)
        self._silent_ticks = 0
        self._opened.set()
        for number, row in frame.rows:
            if number in self._shared and self._resend_if_deferred(number, row):
                continue
            if listener := self._listeners.get(number):
                listener(row)
        if frame.error:
            raise from_tagged(frame.error) or RequestError(frame.error)
        if frame.wants_receipt:  # its task runs after those that the rows have woken
            # It closes the channel again, since `close` may have overtaken the submission that opened it.
            self._start(self._client.tell(self._step, Receipt(self._name, closes=self.is_closed)))

    def _resend_if_deferred(self, number: int, first_row: Row) -> bool:
        inputs = self._shared.pop(number)
        if is_deferred := isinstance(from_tagged(first_row.get("error", "")), Deferred):
            self._start(self._send([(number, inputs)]))
        return is_deferred

    async def _watch(self) -> None:
        """It counts ticks and not time, so that a pause of this process is not held against the server."""
        while self._silent_ticks * _TICK_SECONDS < limits.SILENCE_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            self._silent_ticks += 1
            self._idle_ticks = 0 if self._listeners else self._idle_ticks + 1
            if self._idle_ticks >= _IDLE_TICKS:
                self.close()
        raise Unavailable(f"Triton at {self._client.url} sent nothing for {limits.SILENCE_SECONDS} s")


class Channels:
    """One for each model, opened by the first request that finds none."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._channels: dict[str, Channel] = {}  # by the name of the model's engine step
        self._cancels: dict[str, list[Cancel]] = {}  # likewise: those that go out together
        self._cancelling: set[asyncio.Task[None]] = set()

    def submit(self, target: Target, inputs: Mapping[str, Any], listener: Listener) -> Callable[[], object]:
        channel = self._channels.get(step := _step_of(target))
        if channel is None or channel.is_closed:
            channel = self._channels[step] = Channel(self._client.for_model(target.ensemble), step)
        return channel.submit({"lora_name": target.adapter, **inputs}, listener)

    def cancel(self, target: Target, group: str, error: Exception | None) -> None:
        """With the `error` that the gateway's client gets, that client pays for nothing that it did not receive."""
        if (step := _step_of(target)) not in self._cancels:
            self._cancelling.add(task := asyncio.create_task(self._send_cancels(step)))
            task.add_done_callback(self._cancelling.discard)
        self._cancels.setdefault(step, []).append(Cancel(group, error_billing(error)))
        if (channel := self._channels.get(step)) and channel.is_preparing(group):
            self._client.for_model(target.ensemble).cancel_group(group, error)

    def abort(self, ensemble: str, error: RequestError) -> None:
        if channel := self._channels.get(ModelNames(ensemble).step("tensorrt_llm")):
            channel.abort(error)

    async def close(self) -> None:
        if self._cancelling:
            await asyncio.wait(self._cancelling, timeout=_CLOSE_SECONDS)
        for channel in self._channels.values():
            channel.close()
        if tasks := {task for channel in self._channels.values() for task in channel.tasks}:
            await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)
        for channel in self._channels.values():
            channel.abort(Unavailable("The gateway is shutting down"))

    async def _send_cancels(self, step: str) -> None:
        channel = self._channels.get(step)
        try:
            await self._client.tell(step, Receipt(cancels=self._cancels.pop(step)))
        except RequestError as error:
            if channel:  # or the requests would run on, and be billed
                channel.abort(error)


def _step_of(target: Target) -> str:
    return ModelNames(target.description.ensemble).step("tensorrt_llm")
