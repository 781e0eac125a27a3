"""Runs one ensemble request for each prompt, and makes one answer of their choices, whole or streamed."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from dataclasses import dataclass

from msgspec.json import encode

from triton_tally.client import Client, Response
from triton_tally.gateway.core.errors import renamed
from triton_tally.gateway.core.spool import ChoiceSpool
from triton_tally.gateway.openai.choice import Choice, Json
from triton_tally.gateway.openai.logprobs import Columns
from triton_tally.gateway.openai.sampling import Inputs
from triton_tally.gateway.openai.schema import GenerationRequest
from triton_tally.protocol.errors import RequestError

_UNADMITTED_PROMPTS = 8  # of one request, so that preprocessing's queue stays short for other clients
_LARGE_LOG_PROBS = 2048  # in one response: writing them as JSON would hold up every stream
_large_responses = ThreadPoolExecutor(1, "logprobs")


@dataclass(frozen=True)
class Plan:
    request: GenerationRequest
    prompts: Sequence[Inputs]  # the ensemble's inputs for each
    choices: Sequence[Choice]  # each prompt's `n` in a row
    outputs: Sequence[str]
    params: Mapping[str, str]  # the request's field behind each tensor that has another name


class ChoiceRunner:
    def __init__(self, client: Client, plan: Plan, model: str) -> None:
        self._client = client
        self._plan = plan
        first, options = plan.choices[0], plan.request.stream_options
        self._head: Json = {
            "id": f"{first.id_prefix}-{secrets.token_hex(12)}",
            "object": first.chunk_object if plan.request.stream else first.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = bool(plan.request.stream and options and options.include_usage)
        if self._streams_usage:
            self._head["usage"] = None
        self._group = secrets.token_hex(16)
        self._tasks: list[asyncio.Task[None]] = []
        self._news = asyncio.Event()
        self._changed: dict[int, Choice] = {}
        self._started: dict[int, Choice] = {}
        self._admitted = self._ended = 0  # prompts
        self._failure: Exception | None = None

    async def whole(self) -> AsyncGenerator[bytes, None]:
        with closing(ChoiceSpool()) as spool:
            async with aclosing(self._changes()) as changes:
                async for changed in changes:
                    for choice in changed:
                        if choice.finish_reason:
                            spool.add(choice.index, encode(choice.whole()))
            for part in spool.parts(
                encode(self._head)[:-1] + b',"choices":[', b'],"usage":%b}' % encode(self._usage())
            ):
                yield part

    async def events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._changes()) as changes:
            async for changed in changes:
                yield self._events(changed)
        if self._streams_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def unsent_events(self) -> bytes:
        """For a stream that is cut short: all that was counted and has not gone out, to go before the error."""
        unsent = (c for c in self._started.values() if c.index in self._changed or not c.finish_reason)
        return self._events(unsent, cut=True)

    def _events(self, choices: Iterable[Choice], *, cut: bool = False) -> bytes:
        return b"".join(event(self._head | {"choices": [d]}) for choice in choices for d in choice.deltas(cut=cut))

    async def _changes(self) -> AsyncGenerator[Iterable[Choice], None]:
        """The choices that have grown, whenever some have. A failure is raised behind all that came before it."""
        try:
            await self._admit_all()
            while self._changed or self._ended < len(self._plan.prompts):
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
        while self._admitted < len(prompts):
            most = min(self._admitted + (_UNADMITTED_PROMPTS if self._admitted else 1), len(prompts))
            self._tasks += [asyncio.create_task(self._follow(number)) for number in range(len(self._tasks), most)]
            await self._wait()

    async def _follow(self, number: int) -> None:
        plan = self._plan
        # A lone prompt's first token says as much as a notice would, and each response has its cost.
        notified = len(plan.prompts) > 1
        inputs = plan.prompts[number] | {"request_group": self._group, "notify_admission": notified or None}
        try:
            async with aclosing(self._client.stream(inputs, plan.outputs)) as responses:
                first = await anext(responses)
                self._admitted += 1
                self._news.set()
                if not notified:
                    await self._take(number, first)
                del first
                async for response in responses:
                    await self._take(number, response)
            self._ended += 1
        except RequestError as error:
            self._failure = self._failure or renamed(error, plan.params)
        except Exception as error:
            self._failure = self._failure or error
        self._news.set()

    async def _take(self, number: int, response: Response) -> None:
        sample = response["sequence_index"].item() if "sequence_index" in response else 0
        choice = self._plan.choices[number * self._plan.request.n + sample]
        entries: Columns
        if sum(tensor.size for name, tensor in response.items() if name.endswith("log_probs")) > _LARGE_LOG_PROBS:
            entries = await asyncio.get_running_loop().run_in_executor(_large_responses, choice.entries_of, response)
        else:
            entries = choice.entries_of(response)
        choice.add(response, entries)
        self._changed[choice.index] = self._started[choice.index] = choice
        self._news.set()

    async def _wait(self) -> None:
        if self._failure:
            raise self._failure
        await self._news.wait()
        self._news.clear()

    def _cancel(self) -> None:
        # A stream that broke here may have left sequences behind in the server's queue. A refusal leaves none.
        if self._ended < len(self._tasks) and (self._admitted or not self._failure):
            self._client.cancel_group(self._group)
        for task in self._tasks:
            task.cancel()

    def _usage(self) -> Json:
        choices = self._plan.choices
        firsts = choices[:: self._plan.request.n]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        completion = sum(choice.completion_tokens for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)},
        }


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)
