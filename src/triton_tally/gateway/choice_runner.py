"""Runs one ensemble request for each choice, and makes one answer of them, whole or streamed."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.json import encode

from triton_tally.client import Client
from triton_tally.gateway.choice import Choice, Json
from triton_tally.gateway.errors import renamed
from triton_tally.gateway.schema import GenerationRequest
from triton_tally.protocol.errors import RequestError


@dataclass(frozen=True)
class Plan:
    request: GenerationRequest
    choices: Sequence[Choice]  # each prompt's `n` in a row
    outputs: Sequence[str]
    params: Mapping[str, str]  # the request's field behind each tensor that has another name


class ChoiceRunner:
    def __init__(self, client: Client, plan: Plan, model: str) -> None:
        self._client = client
        self._plan = plan
        first = plan.choices[0]
        self._head = {
            "id": f"{first.id_prefix}-{secrets.token_hex(12)}",
            "object": first.chunk_object if plan.request.stream else first.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tasks: list[asyncio.Task[None]] = []
        self._news = asyncio.Event()
        self._changed: dict[int, Choice] = {}
        self._running = len(plan.choices)
        self._failure: Exception | None = None

    async def whole(self) -> AsyncGenerator[bytes, None]:
        try:
            await self._start()
            while self._running:
                await self._wait()
            choices = [choice.whole() for choice in self._plan.choices]
            yield encode(self._head | {"choices": choices, "usage": self._usage()})
        finally:
            self._cancel()

    async def events(self) -> AsyncGenerator[bytes, None]:
        options = self._plan.request.stream_options
        with_usage = bool(options and options.include_usage)
        head = self._head | {"usage": None} if with_usage else self._head
        try:
            await self._start()
            while self._changed or self._running:
                if not self._changed:
                    await self._wait()
                changed, self._changed = self._changed.values(), {}
                yield b"".join(event(head | {"choices": [d]}) for choice in changed for d in choice.deltas())
                self._raise_failure()
            if with_usage:
                yield event(head | {"choices": [], "usage": self._usage()})
            yield b"data: [DONE]\n\n"
        finally:
            self._cancel()

    async def _start(self) -> None:
        """Returns once every choice has been admitted, so that any refusal can still have its status.

        The first goes ahead alone: a bad request is then refused once, and the rest find the prompt cached.
        """
        for wave in (self._plan.choices[:1], self._plan.choices[1:]):
            self._tasks += [asyncio.create_task(self._follow(choice)) for choice in wave]
            while len(self._changed) < len(self._tasks):
                await self._wait()

    async def _follow(self, choice: Choice) -> None:
        try:
            async with aclosing(self._client.stream(choice.inputs, self._plan.outputs)) as responses:
                async for response in responses:
                    choice.add(response)
                    self._changed[choice.index] = choice
                    self._news.set()
            self._running -= 1
        except RequestError as error:
            self._failure = self._failure or renamed(error, self._plan.params)
        except Exception as error:
            self._failure = self._failure or error
        self._news.set()

    async def _wait(self) -> None:
        await self._news.wait()
        self._news.clear()
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _usage(self) -> Json:
        firsts = self._plan.choices[:: self._plan.request.n]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        completion = sum(choice.completion_tokens for choice in self._plan.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)
