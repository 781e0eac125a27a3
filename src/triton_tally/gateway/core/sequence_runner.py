"""Submits one request for each prompt, and hands their sequences to the API's writer, whole or as deltas."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from triton_tally.gateway.core.errors import ApiError, renamed
from triton_tally.gateway.core.plan import PROMPTS_AT_ONCE, Columns, Delta, Exchange, GenerationPlan, joined
from triton_tally.gateway.core.request_id import serial_of
from triton_tally.gateway.core.sequence import RunningSequence
from triton_tally.gateway.upstream.channel import Channels
from triton_tally.gateway.upstream.discovery import Target
from triton_tally.protocol.channel import Row
from triton_tally.protocol.errors import RequestError, Unavailable, from_tagged

_KEEP_ALIVE_SECONDS = 5.0  # between looks at a stream, so it is silent for at most twice as long


class SequenceRunner:
    def __init__(self, channels: Channels, target: Target, plan: GenerationPlan, exchange: Exchange) -> None:
        self._channels, self._target, self._plan, self._exchange = channels, target, plan, exchange
        self._writer = plan.writer(exchange.model, exchange.usage, serial_of(exchange.request.scope))
        self._sequences: dict[int, RunningSequence] = {}  # those that have had a row, by prompt * n + sample
        self._parts: dict[int, Columns] = {}  # likewise: what came ahead of a sequence's next row
        self._counted_prompts: set[int] = set()
        self._group = secrets.token_hex(16)
        self._writer.context_length = target.description.context_length
        self._stop_listening: list[Callable[[], object]] = []  # for each prompt that was submitted
        self._news: asyncio.Future[None] | None = None
        self._changed: dict[int, RunningSequence] = {}
        self._unfinished = len(plan.prompts) * plan.n
        self._failure: Exception | None = None
        self._is_accepted = False  # by the server, ahead of any token
        self._silent_looks = 0

    async def whole(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._finished()) as sequences, aclosing(self._writer.whole(sequences)) as parts:
            try:
                async for part in parts:
                    yield part
            except Exception as error:  # the writer's own too, as when there is no room for its spool
                self._failure = error
                raise

    async def events(self) -> AsyncGenerator[bytes, None]:
        """One part for each frame, or for all the frames that came while the client was busy."""
        write, looking = self._writer.events, None
        try:
            await self._admit_all()
            while not (self._changed or self._is_accepted):
                await self._wait()
            if self._unfinished:
                looking = asyncio.create_task(self._look_for_silence())
            if not self._changed and not self._failure:
                yield self._writer.first_events()
            while self._changed or self._unfinished:
                if self._changed:
                    changed, self._changed = self._changed.values(), {}
                    if events := b"".join([write(sequence.take()) for sequence in changed]):
                        self._silent_looks = 0
                    yield events if self._unfinished else events + self._writer.last_events()
                elif self._silent_looks > 1 and not self._failure:
                    self._silent_looks = 0
                    yield self._writer.keep_alive()
                else:
                    await self._wait()
        finally:
            if looking:
                looking.cancel()
            self._cancel()

    def error_events(self, error: ApiError) -> bytes:
        """The end of a stream that is cut short: all that was counted and has not gone out, and then the error."""
        unsent = (s for s in self._sequences.values() if s.index in self._changed or not s.finish_reason)
        events = b"".join(self._writer.events(sequence.take(cut=True)) for sequence in unsent)
        return events + self._writer.error_events(error)

    async def _finished(self) -> AsyncGenerator[Delta, None]:
        try:
            await self._admit_all()
            while self._changed or self._unfinished:
                if not self._changed:
                    await self._wait()
                changed, self._changed = self._changed.values(), {}
                for sequence in [sequence for sequence in changed if sequence.finish_reason]:
                    yield sequence.take()
        finally:
            self._cancel()

    async def _admit_all(self) -> None:
        """Returns once every prompt is in the server's queue, so that any refusal can still have its status.

        The first goes ahead alone, so that a bad option is refused once.
        """
        prompts, exchange = self._plan.prompts, self._exchange
        # A single prompt needs no notice of its admission: its first row shows that.
        shared = {"stream": True, "request_group": self._group, "notify_admission": len(prompts) > 1 or None}
        while (admitted := len(exchange.answered)) < len(prompts):
            most = 0 if self._failure else min(admitted + (PROMPTS_AT_ONCE if admitted else 1), len(prompts))
            for number in range(exchange.sent, most):
                listener = partial(self._receive, number)
                try:
                    self._stop_listening.append(self._channels.submit(self._target, prompts[number] | shared, listener))
                except RequestError as error:  # a value that its tensor cannot hold
                    self._failure = renamed(error, self._plan.params)
                    break
                exchange.sent += 1
            await self._wait()

    def _receive(self, number: int, row: Row) -> None:
        answered = self._exchange.answered
        try:
            if "error" in row:
                self._exchange.refused |= {number} - answered
                raise renamed(from_tagged(row["error"]) or RequestError(row["error"]), self._plan.params)
            if "is_accepted" in row:
                self._is_accepted = True
            elif number in answered or len(self._plan.prompts) == 1:  # and so no mere notice
                self._take(number, row)
            answered.add(number)
        except Exception as error:
            self._failure = self._failure or error
            self._stop_listening[number]()
        self._wake()

    async def _look_for_silence(self) -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            self._silent_looks += 1
            self._wake()

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _take(self, number: int, row: Row) -> None:
        plan = self._plan
        index = number * plan.n + row.get("sequence_index", 0)
        columns = plan.columns_of(row) if plan.columns_of else {}
        if self._parts:
            columns = joined(self._parts.pop(index, None), columns)
        if "is_part" in row:
            self._parts[index] = columns
            return
        if (sequence := self._sequences.get(index)) is None:
            sequence = RunningSequence(index, self._exchange.usage)
            sequence.add(row, columns)
            self._sequences[index] = sequence
            self._count_prompt(number, row)
        else:
            sequence.add(row, columns)
        self._changed[index] = sequence
        self._unfinished -= sequence.finish_reason is not None

    def _count_prompt(self, number: int, row: Row) -> None:
        """A prompt counts once. Its cached tokens are its first sample's, since the others reuse that one's work."""
        usage = self._exchange.usage
        if number not in self._counted_prompts:
            self._counted_prompts.add(number)
            usage.prompt_tokens += row["input_token_len"]
            usage.image_tokens += row.get("image_token_len", 0)
        if not row.get("sequence_index"):
            usage.cached_tokens += row["cached_token_len"]

    def _wait(self) -> "asyncio.Future[None]":
        """A failure is raised only here, and so after all earlier output."""
        if self._failure:
            raise self._failure
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def _cancel(self) -> None:
        self._exchange.finish_reasons = [s.finish_reason for _, s in sorted(self._sequences.items()) if s.finish_reason]
        # The server may have sequences left in its queue, or records that wait for the other prompts. Its own refusal
        # of the first prompt leaves neither.
        was_refused = not self._exchange.answered and self._failure and not isinstance(self._failure, Unavailable)
        if self._unfinished and self._exchange.sent and not was_refused:
            self._channels.cancel(self._target, self._group, self._failure or self._exchange.cutoff)
        while self._stop_listening:
            self._stop_listening.pop()()
