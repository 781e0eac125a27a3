"""Responses and Messages against chat completions, on `replay`."""

import json
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

import aiohttp

from scripts.bench.pipeline import REPLAY, load, rates
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import Inputs, Transport, events, http_session

STREAMS, TOKENS = 64, 1000
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def _body(path: str, inputs: Inputs, scored: bool) -> dict[str, Any]:
    messages = [{"role": "user", "content": " ".join(map(str, inputs["prompt_token_ids"][:16]))}]
    shared = {"model": "ensemble", "stream": True, "ignore_eos": True}
    if path == RESPONSES:
        include = ["message.output_text.logprobs"] if scored else []
        return shared | {"input": messages, "max_output_tokens": inputs["max_tokens"], "include": include}
    own = {"logprobs": scored, "stream_options": {"include_usage": True}} if path == CHAT else {}
    return shared | own | {"messages": messages, "max_tokens": inputs["max_tokens"]}


def over_route(session: aiohttp.ClientSession, url: str, path: str, scored: bool) -> Transport:
    """The count comes from the last event that has usage."""
    member = "completion_tokens" if path == CHAT else "output_tokens"

    async def stream(inputs: Inputs) -> AsyncGenerator[int, None]:
        tokens = 0
        async for event in events(session, url + path, _body(path, inputs, scored)):
            if (start := event.rfind(b'"usage":{')) >= 0:
                tokens = json.JSONDecoder().raw_decode(event[start:].partition(b":")[2].decode())[0][member]
            yield tokens

    return stream


async def run(results: Results) -> None:
    with LocalServer(*REPLAY) as server:
        async with http_session() as session:
            for scored, paths in ((False, (RESPONSES, MESSAGES)), (True, (RESPONSES,))):
                title = f"replay, {STREAMS} streams{' with logprobs' if scored else ''}"
                routes = {path: over_route(session, server.openai, path, scored) for path in (CHAT, *paths)}
                runs = await results.in_turn(title, {p: partial(load, r, STREAMS, TOKENS) for p, r in routes.items()})
                for path in paths:
                    shares = [100 * ratio for ratio in ratios(rates(runs[path]), rates(runs[CHAT]))]
                    results.add(Figure(f"{title}, {path}: share of chat completions' rate", shares, "%", at_least=90))
