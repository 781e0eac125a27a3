"""What the soak does beside its ordinary requests: leaving the queue, large requests, and pausing the server."""

import asyncio
import random
from collections.abc import Awaitable, Callable

import psutil

from scripts.soak.traffic import LEAVERS_LIMIT, PROMPT_IDS, Traffic

_QUEUE_LEAVERS_PROMPT = 20  # tokens

_CHOICES = 16
_PAUSE_SECONDS = 2


async def leave_the_queue(traffic: Traffic, draw: random.Random) -> None:
    """Hang up at the gateway with most of the choices still waiting, which the audit must find cancelled."""
    prompt = draw.sample(PROMPT_IDS, _QUEUE_LEAVERS_PROMPT)
    body = {"model": "ensemble", "prompt": prompt, "n": _CHOICES, "max_tokens": LEAVERS_LIMIT, "ignore_eos": True}
    async with traffic.session.post(f"{traffic.server.openai}/v1/completions", json=body | {"stream": True}) as reply:
        if not (await reply.content.readuntil(b"data: ")).endswith(b"data: "):  # keep-alives may come first
            traffic.faults.append(f"a request with {_CHOICES} choices got the status {reply.status}")
    traffic.counts["prompt tokens"] += len(prompt)
    traffic.counts["leave"] += _CHOICES
    traffic.counts["queue leavers"] += _CHOICES


async def send_large_requests(traffic: Traffic, draw: random.Random) -> None:
    """A prompt far beyond the context, and a long one that is scored with alternatives."""
    url, prompt = f"{traffic.server.openai}/v1/completions", draw.sample(PROMPT_IDS, 400)
    async with traffic.session.post(url, json={"model": "ensemble", "prompt": "a word " * 300_000}) as reply:
        if (await reply.json()).get("error", {}).get("code") != "context_length_exceeded":
            traffic.faults.append(f"an overlong prompt got the status {reply.status}")
    traffic.counts["refusal"] += 1
    scoring = {"model": "ensemble", "prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 0}
    async with traffic.session.post(url, json=scoring) as reply:
        choices = (await reply.json()).get("choices") or [{}]
    if len(choices[0].get("logprobs", {}).get("top_logprobs", ())) != len(prompt):
        traffic.faults.append(f"a long prompt was not scored: status {reply.status}")
    traffic.counts["finish"] += 1
    traffic.counts["prompt tokens"] += len(prompt)


async def pause(traffic: Traffic, draw: random.Random) -> None:
    """Stop the gateway, or tritonserver, or the supervisor. Triton itself gives up a stub that is paused under load."""
    server = traffic.server
    process = draw.choice([server.find("gateway"), server.find("tritonserver"), psutil.Process(server.process.pid)])
    process.suspend()
    try:
        await asyncio.sleep(_PAUSE_SECONDS)
    finally:
        process.resume()
    traffic.counts["pause"] += 1


def disturbance_at(number: int, total: int) -> Callable[[Traffic, random.Random], Awaitable[None]] | None:
    """What happens before the request with this number: over a run, 8 pauses and 40 of each of the others."""
    if number % max(total // 8, 1) == total // 16:
        return pause
    return {1: leave_the_queue, 2: send_large_requests}.get(number % max(total // 40, 3))
