"""The routes that talk to Triton."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import Request, Response

from triton_tally.client import Client
from triton_tally.gateway.core.body import read_body
from triton_tally.gateway.core.catalog import Catalog
from triton_tally.gateway.core.choice_runner import ChoiceRunner, Plan
from triton_tally.gateway.core.fields import Parsed, parse_request
from triton_tally.gateway.core.health import Health
from triton_tally.gateway.core.reply import Cutoffs, Reply
from triton_tally.gateway.openai.chat import plan_chat
from triton_tally.gateway.openai.completions import plan_completion
from triton_tally.gateway.openai.embeddings import embed, texts_of
from triton_tally.gateway.openai.schema import ChatRequest, CompletionRequest, EmbeddingRequest
from triton_tally.protocol.limits import check_capacity
from triton_tally.protocol.run_files import RunFiles
from triton_tally.settings import Settings

Prepared = TypeVar("Prepared")

_LARGE_BODY_BYTES = 1 << 16


class Routes:
    """Make it inside a running event loop."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._health = Health(client, RunFiles.from_environment())
        self._catalog = Catalog(self._health)
        self._cutoffs = Cutoffs(asyncio.get_running_loop().create_future(), settings.deadline_seconds)

    def end_open_requests(self) -> None:
        self._cutoffs.shutdown.set_result(None)

    async def chat(self, request: Request) -> Response:
        _, plan = await self._read(request, ChatRequest, plan_chat)
        return await self._generate(plan)

    async def completions(self, request: Request) -> Response:
        _, plan = await self._read(request, CompletionRequest, plan_completion)
        return await self._generate(plan)

    async def embeddings(self, request: Request) -> Response:
        parsed, texts = await self._read(request, EmbeddingRequest, texts_of)
        model = await self._catalog.embedding_model(parsed.model)
        return Reply(embed(self._client, parsed, texts, model), self._cutoffs)

    async def models(self) -> Response:
        return _json({"object": "list", "data": await self._catalog.cards()})

    async def model(self, name: str) -> Response:
        return _json(await self._catalog.card(name))

    async def health(self) -> Response:
        await self._health.check()
        return _json({"status": "ok"})

    async def live(self) -> Response:
        """The gateway itself answers, whatever state Triton is in."""
        return _json({"status": "ok"})

    async def _generate(self, plan: Plan) -> Response:
        target = await self._catalog.language_model(plan.request.model)
        check_capacity("prompt" if len(plan.prompts) > 1 else "n", len(plan.choices), target.description.capacity)
        runner = ChoiceRunner(self._client.for_model(target.ensemble, target.adapter), plan, target.name)
        if plan.request.stream:
            return Reply(runner.events(), self._cutoffs, runner.unsent_events)
        return Reply(runner.whole(), self._cutoffs)

    async def _read(
        self, request: Request, kind: type[Parsed], prepare: Callable[[Parsed, Settings], Prepared]
    ) -> tuple[Parsed, Prepared]:
        body = await read_body(request, self._settings.max_body_bytes)

        def work() -> tuple[Parsed, Prepared]:
            parsed = parse_request(body, kind, self._settings)
            return parsed, prepare(parsed, self._settings)

        # In a thread, the passes over a large body let the open streams run in between.
        return await asyncio.to_thread(work) if len(body) > _LARGE_BODY_BYTES else work()


def _json(payload: object) -> Response:
    return Response(msgspec.json.encode(payload), media_type="application/json")
