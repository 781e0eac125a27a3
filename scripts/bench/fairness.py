"""How long another client's short request takes beside a heavy one, and how much the server grows meanwhile."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import aiohttp
import psutil

from scripts.bench.pipeline import REPLAY
from scripts.bench.results import Figure, Results
from testbed.serving import LocalServer
from triton_tally.bench.load import http_session, random_prompt

Body = dict[str, Any]

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_SYNC, _GENERATE = "/v2/models/ensemble_sync/generate", "/v2/models/ensemble/generate"
_PAUSE_SECONDS = 0.05  # between short requests, and between readings of the memory
_LONGEST_SECONDS = 30  # after which the heavy client leaves


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    bodies: Sequence[Body]  # sent at once
    status: int = 200
    short: Body = field(default_factory=dict)  # further fields of the short request
    flags: Sequence[str] = (*REPLAY, "--max-batch-size=32")


def _cases() -> list[Case]:
    long = {"model": "ensemble", "ignore_eos": True, "max_tokens": 500}
    padded = [{"role": "user", "content": "Hi", "name": "a" * 3_000_000}]
    scoring = {"prompt": [random_prompt(8192) for _ in range(32)], "echo": True, "logprobs": 20, "max_tokens": 0}
    guides = ({"guided_decoding_guide": "a?" * (60_000 + number)} for number in range(10))
    return [
        Case("n 128", _COMPLETIONS, [long | {"prompt": "Hi", "n": 128, "stream": True}]),
        Case("a 3 MB body with n 128", _CHAT, [long | {"messages": padded, "n": 128}]),
        Case(
            "4 prompts of 4 million characters",
            _COMPLETIONS,
            [long | {"prompt": "sesame 1 " * 440_000}] * 4,
            400,
            {"prompt": "word " * 4000},
        ),
        Case(
            "4 texts of 4 million characters to tokenize",
            "/tokenize",
            [{"prompt": "sesame 1 " * 440_000}] * 4,
            short={"prompt": "word " * 4000},
        ),
        Case("32 full contexts scored with 20 alternatives", _COMPLETIONS, [long | scoring]),
        Case(
            "1,300 calls to ensemble_sync",
            _SYNC,
            [{"text_input": "Hi", "ignore_eos": True, "max_tokens": 100}] * 1300,
            flags=(*REPLAY, "--max-batch-size=2048"),
        ),
        Case(
            "10 slow regexes, on openvino",  # `replay` compiles no guides
            _GENERATE,
            [{"text_input": "Hi", "max_tokens": 1, "guided_decoding_guide_type": "regex"} | guide for guide in guides],
            400,
            {"response_format": {"type": "json_object"}},
            ("--engine=openvino",),
        ),
    ]


async def run(results: Results) -> None:
    for case in _cases():
        alone, beside, growth = zip(*[await _measure(case) for _ in range(results.repeats)], strict=True)
        allowed = max(5 * median(alone), 1000)
        results.add(Figure(f"beside {case.name}: the slowest short request", beside, "ms", at_most=round(allowed)))
        results.add(Figure(f"beside {case.name}: growth of the server", growth, "MB", at_most=300))
        results.add(Figure(f"beside {case.name}: that short request alone", alone, "ms"))


async def _measure(case: Case) -> tuple[float, float, float]:
    """On a fresh server, since one keeps much of the memory that it has used."""
    bodies = [json.dumps(body).encode() for body in case.bodies]
    short = json.dumps({"model": "ensemble", "prompt": "Hi", "max_tokens": 2} | case.short).encode()
    with LocalServer(*case.flags) as server:
        async with http_session() as session, http_session() as other:

            async def short_ms() -> float:
                start = time.perf_counter()
                await _post(other, server.openai + _COMPLETIONS, short, 200)
                return 1000 * (time.perf_counter() - start)

            # A warm-up. A guide is remembered once it has been compiled, so that one is timed alone only afterwards.
            await _post(other, server.openai + _COMPLETIONS, b'{"model": "ensemble", "prompt": "Hi"}', 200)
            alone = [] if "response_format" in case.short else [await short_ms() for _ in range(5)]
            url = (server.http if case.route.startswith("/v2") else server.openai) + case.route
            before = server.resident_bytes()
            heavy = asyncio.gather(*(_post(session, url, body, case.status) for body in bodies))
            peak = asyncio.create_task(_peak_bytes(server, heavy))
            beside: list[float] = []
            end = time.perf_counter() + _LONGEST_SECONDS
            while not beside or not (heavy.done() or time.perf_counter() > end):
                await asyncio.sleep(_PAUSE_SECONDS)
                beside.append(await short_ms())
            heavy.cancel()
            with suppress(asyncio.CancelledError):
                await heavy
            await asyncio.to_thread(server.wait_until_idle)
            alone = alone or [await short_ms() for _ in range(5)]
            return median(alone), max(beside), (await peak - before) / 1e6


async def _post(session: aiohttp.ClientSession, url: str, body: bytes, status: int) -> None:
    async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as reply:
        if reply.status != status:
            raise RuntimeError(f"{url} answered {reply.status}, not {status}: {(await reply.text())[:300]}")
        async for _ in reply.content.iter_any():
            pass


async def _peak_bytes(server: LocalServer, until: "asyncio.Future[Any]") -> int:
    peak = 0
    while not (peak and until.done()):
        with suppress(psutil.Error):  # a guide's trial has just ended
            peak = max(peak, await asyncio.to_thread(server.resident_bytes))
        await asyncio.sleep(_PAUSE_SECONDS)
    return peak
