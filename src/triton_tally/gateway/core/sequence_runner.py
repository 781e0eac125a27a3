"""Runs one ensemble request for each prompt, and hands their sequences to the API's writer, whole or as deltas."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from triton_tally.gateway.core.errors import ApiError, renamed
from triton_tally.gateway.core.plan import PROMPTS_AT_ONCE, Columns, Delta, Exchange, GenerationPlan
from triton_tally.gateway.core.sequence import OUTPUTS, RunningSequence
from triton_tally.gateway.upstream.client import LARGE_RESPONSES, Client, Response
from triton_tally.protocol.errors import RequestError

_LARGE_LOG_PROBS = 2048  # in one response: writing them as JSON would hold up every stream


class SequenceRunner:
    def __init__(self, client: Client, plan: GenerationPlan, exchange: Exchange) -> None:
        self._client = client
        self._plan = plan
        self._exchange = exchange
        self._writer = plan.writer(exchange.model, exchange.usage)
        self._sequences: dict[int, RunningSequence] = {}  # those that have had a response, by prompt * n + sample
        self._counted_prompts: dict[int, int] = {}  # with the cached tokens that `usage` has of each
        self._group = secrets.token_hex(16)
        self._tasks: list[asyncio.Task[None]] = []
        self._news = asyncio.Event()
        self._changed: dict[int, RunningSequence] = {}
        self._ended_prompts = 0
        self._failure: Exception | None = None

    async def whole(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._finished()) as sequences, aclosing(self._writer.whole(sequences)) as parts:
            try:
                async for part in parts:
                    yield part
            except Exception as error:  # the writer's own too, as when there is no room for its spool
                self._failure = error
                raise

    async def events(self) -> AsyncGenerator[bytes, None]:
        write = self._writer.events
        async with aclosing(self._changes()) as changes:
            async for changed in changes:
                yield b"".join([write(sequence.take()) for sequence in changed])
        yield self._writer.last_events()

    def error_events(self, error: ApiError) -> bytes:
        """The end of a stream that is cut short: all that was counted and has not gone out, and then the error."""
        unsent = (s for s in self._sequences.values() if s.index in self._changed or not s.finish_reason)
        events = b"".join(self._writer.events(sequence.take(cut=True)) for sequence in unsent)
        return events + self._writer.error_events(error)

    async def _finished(self) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._changes()) as changes:
            async for changed in changes:
                for sequence in [sequence for sequence in changed if sequence.finish_reason]:
                    yield sequence.take()

    async def _changes(self) -> AsyncGenerator[Iterable[RunningSequence], None]:
        """The sequences that have grown, whenever some have. A failure is raised after all earlier output."""
        try:
            await self._admit_all()
            while self._changed or self._ended_prompts < len(self._plan.prompts):
                if self._changed:
                    changed, self._changed = self._changed.values(), {}
                    yield changed
                else:
                    await self._wait()
        finally:
            self._cancel()

    async def _admit_all(self) -> None:
        """Returns once every prompt is in the server's queue, so that any refusal can still have its status.

        The first goes ahead alone, so that a bad option is refused once.
        """
        prompts = self._plan.prompts
        while (admitted := len(self._exchange.answered)) < len(prompts):
            most = min(admitted + (PROMPTS_AT_ONCE if admitted else 1), len(prompts))
            self._tasks += [asyncio.create_task(self._follow(number)) for number in range(len(self._tasks), most)]
            await self._wait()

    async def _follow(self, number: int) -> None:
        plan, exchange = self._plan, self._exchange
        exchange.sent += 1
        # A single prompt needs no notice of its admission: its first token shows that, and saves a response.
        notified = len(plan.prompts) > 1
        # Triton notices a client that has gone only when it has a response to send, so always stream.
        inputs = plan.prompts[number] | {
            "stream": True,
            "request_group": self._group,
            "notify_admission": notified or None,
        }
        try:
            async with aclosing(self._client.stream(inputs, (*OUTPUTS, *plan.outputs))) as responses:
                first = await anext(responses)
                exchange.answered.add(number)
                self._news.set()
                if not notified:
                    await self._take(number, first)
                del first  # a scored prompt's tensors are large, and the stream may be long
                async for response in responses:
                    await self._take(number, response)
            self._ended_prompts += 1
        except RequestError as error:
            exchange.refused |= {number} - exchange.answered
            self._failure = self._failure or renamed(error, plan.params)
        except Exception as error:
            self._failure = self._failure or error
        self._news.set()

    async def _take(self, number: int, response: Response) -> None:
        sample = response["sequence_index"].item() if "sequence_index" in response else 0
        index, columns = number * self._plan.n + sample, await self._columns(response)
        sequence = self._sequences.get(index) or RunningSequence(index, self._exchange.usage)
        sequence.add(response, columns)
        if sample == 0 or number not in self._counted_prompts:
            self._count_prompt(number, response)
        self._changed[index] = self._sequences[index] = sequence
        self._news.set()

    async def _columns(self, response: Response) -> Columns:
        if (columns_of := self._plan.columns_of) is None:
            return {}
        if sum(tensor.size for name, tensor in response.items() if name.endswith("log_probs")) > _LARGE_LOG_PROBS:
            return await asyncio.get_running_loop().run_in_executor(LARGE_RESPONSES, columns_of, response)
        return columns_of(response)

    def _count_prompt(self, number: int, response: Response) -> None:
        """A prompt counts once. Its cached tokens are its first sample's, since the others reuse that one's work."""
        usage, cached = self._exchange.usage, response["cached_token_len"].item()
        if number not in self._counted_prompts:
            usage.prompt_tokens += response["input_token_len"].item()
        usage.cached_tokens += cached - self._counted_prompts.get(number, 0)
        self._counted_prompts[number] = cached

    async def _wait(self) -> None:
        if self._failure:
            raise self._failure
        await self._news.wait()
        self._news.clear()

    def _cancel(self) -> None:
        # The server may have sequences left in its queue, or records that wait for the other prompts.
        # A refusal of the first prompt leaves neither.
        if self._ended_prompts < len(self._plan.prompts) and (self._exchange.answered or not self._failure):
            self._client.cancel_group(self._group, self._failure or self._exchange.cutoff)
        while self._tasks:  # a cancelled task that stayed here would be a reference cycle, holding the request's body
            self._tasks.pop().cancel()
