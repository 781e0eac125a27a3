"""The soak's requests. Each checks its own answer, and notes what it received."""

import json
import random
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from testbed.serving import LocalServer
from triton_tally.bench.load import events
from triton_tally.gateway.upstream.client import Client
from triton_tally.protocol.errors import RequestError

MIX = {"finish": 70, "refusal": 10, "leave": 20}  # to leave is to cancel on gRPC, and to hang up on HTTP
PROMPT_IDS = range(300, 20000)  # ordinary tokens of the default model
LEAVERS_LIMIT = 8000  # nearly the context, so that only leaving ends such a request


@dataclass
class Piece:
    """One response, whichever route it came by."""

    text: str
    tokens: int
    finished: bool
    ids: list[int] | None = None
    total: int | None = None
    prompt_tokens: int | None = None


@dataclass
class Traffic:
    server: LocalServer
    client: Client
    session: aiohttp.ClientSession
    decode: Callable[[list[int]], str]
    cases: list[tuple[list[int], list[int]]]  # each prompt with the ids that must come of it
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    async def send(self, number: int) -> None:
        draw = random.Random(number)
        (kind,) = draw.choices(list(MIX), list(MIX.values()))
        route = draw.choice([self._grpc, self._http, self._gateway])
        prompt, expected = draw.choice(self.cases)
        limit = {"finish": draw.randint(1, len(expected)), "refusal": -1, "leave": LEAVERS_LIMIT}[kind]
        pieces: list[Piece] = []
        try:
            async with aclosing(route(prompt, limit, kind == "leave" or draw.random() < 0.7)) as responses:
                async for piece in responses:
                    pieces.append(piece)
                    if kind == "leave" and piece.tokens:
                        break
            fault = "it was answered" if kind == "refusal" else self._fault(pieces, prompt, expected[:limit], kind)
        except RequestError as error:
            fault = None if kind == "refusal" and "max_tokens" in str(error) else str(error)
        if fault:
            self.faults.append(f"request {number} ({kind}, {route.__name__[1:]}): {fault}")
        self.counts[kind] += 1
        self.counts["prompt tokens"] += len(prompt) * bool(pieces)
        self.counts["got a token"] += bool(pieces)
        self.counts[f"{kind} tokens"] += sum(piece.tokens for piece in pieces)

    def _fault(self, pieces: list[Piece], prompt: list[int], expected: list[int], kind: str) -> str | None:
        count = 0
        for piece in pieces:
            if (
                piece.ids is not None
                and piece.ids[: max(len(expected) - count, 0)] != expected[count : count + piece.tokens]
            ):
                return f"ids {piece.ids} came at position {count} of {expected}"
            count += piece.tokens
            if piece.total not in (None, count) or piece.prompt_tokens not in (None, len(prompt)):
                return f"usage {piece.prompt_tokens} + {piece.total} came for {len(prompt)} + {count} tokens"
        text, wanted = "".join(piece.text for piece in pieces), self.decode(expected)
        if kind == "leave":
            return None if wanted.startswith(text) or text.startswith(wanted.rstrip("\ufffd")) else f"{text!r} came"
        if (text, count, sum(piece.finished for piece in pieces)) != (wanted, len(expected), 1):
            return f"{count} tokens and {text!r} came instead of {len(expected)} and {wanted!r}"
        return None

    async def _grpc(self, prompt: list[int], limit: int, stream: bool) -> AsyncGenerator[Piece, None]:
        async with aclosing(self.client.stream(_inputs(prompt, limit, stream))) as responses:
            async for response in responses:
                yield _piece(response | {"text_output": response["text_output"][0].decode()})

    async def _http(self, prompt: list[int], limit: int, stream: bool) -> AsyncGenerator[Piece, None]:
        route = "ensemble/generate_stream" if stream else "ensemble_sync/generate"
        async with aclosing(
            self._post(f"{self.server.http}/v2/models/{route}", _inputs(prompt, limit, stream))
        ) as replies:
            async for reply in replies:
                yield _piece(reply)

    async def _gateway(self, prompt: list[int], limit: int, stream: bool) -> AsyncGenerator[Piece, None]:
        body = {"model": "ensemble", "prompt": prompt, "max_tokens": limit, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "stream": stream, "stream_options": {"include_usage": True} if stream else None}
        async with aclosing(self._post(f"{self.server.openai}/v1/completions", body)) as replies:
            async for reply in replies:
                choice, usage = (reply["choices"] or [{}])[0], reply.get("usage") or {}
                yield Piece(
                    text=choice.get("text", ""),
                    tokens=len((choice.get("logprobs") or {}).get("tokens", ())),
                    finished=bool(choice.get("finish_reason")),
                    total=usage.get("completion_tokens"),
                    prompt_tokens=usage.get("prompt_tokens"),
                )

    async def _post(self, url: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        if not body["stream"]:
            async with self.session.post(url, json=body) as reply:
                yield _checked(await reply.read())
            return
        async with aclosing(events(self.session, url, body)) as received:
            async for event in received:
                if not event.endswith(b"[DONE]"):
                    yield _checked(event.removeprefix(b"data: "))


def _inputs(prompt: list[int], limit: int, stream: bool) -> dict[str, Any]:
    return {
        "prompt_token_ids": prompt,
        "max_tokens": limit,
        "ignore_eos": True,
        "return_log_probs": True,
        "stream": stream,
    }


def _checked(data: bytes) -> dict[str, Any]:
    if "error" in (reply := json.loads(data)):
        raise RequestError(str(reply["error"]))
    return reply


def _piece(outputs: dict[str, Any]) -> Piece:
    ids, (total,), (prompt,) = (
        np.ravel(outputs[n]).tolist() for n in ("output_ids", "output_token_len", "input_token_len")
    )
    return Piece(outputs["text_output"], len(ids), "finish_reason" in outputs, ids, total, prompt)
