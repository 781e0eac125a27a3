"""Five accounts' requests, to servers that keep being killed. Each notes what its client saw."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import count

import aiohttp

from scripts.soak.traffic import LEAVERS_LIMIT, PROMPT_IDS
from testbed.serving import LocalServer
from triton_tally.gateway.upstream.client import Client
from triton_tally.protocol.errors import RequestError

SMALL_BUDGET = 20_000
ACCOUNTS: dict[str, dict[str, int]] = {
    "unlimited": {},
    "rate-limited": {"rpm": 100_000, "max_parallel": 1000},
    "large budget": {"budget_tokens": 10**12},
    "small budget": {"budget_tokens": SMALL_BUDGET},
    "direct": {},  # calls Triton itself
}


@dataclass
class Seen:
    account: str
    prompt: list[int]
    max_tokens: int
    n: int
    leaves: bool
    sent_at: float = field(default_factory=time.time)
    ended_at: float = 0
    tokens: int = 0  # received, by their logprobs
    usage: tuple[int, int] | None = None  # prompt and completion tokens, if it finished
    left: bool = False  # by its own will


@dataclass
class Tenants:
    servers: Sequence[LocalServer]  # one that is killed outright is replaced in this list
    secrets: dict[str, str]
    session: aiohttp.ClientSession
    seen: dict[str, Seen] = field(default_factory=dict)  # by `user`, which no two requests share
    stopping: bool = False
    over_budget: int = 0  # refusals
    _numbers: "count[int]" = field(default_factory=count)
    _clients: dict[str, Client] = field(default_factory=dict)

    async def keep_asking(self) -> None:
        while not self.stopping:
            draw = random.Random(number := next(self._numbers))
            account, server, leaves = draw.choice(list(ACCOUNTS)), draw.choice(self.servers), draw.random() < 0.2
            prompt = draw.sample(PROMPT_IDS, draw.randint(1, 50))
            n = 1 if account == "direct" else draw.choice([1, 1, 3])
            seen = Seen(account, prompt, LEAVERS_LIMIT if leaves else draw.randint(1, 200), n, leaves)
            self.seen[user := f"user {number}"] = seen
            try:
                await (self._direct if account == "direct" else self._gateway)(server, user, seen)
            except (RequestError, aiohttp.ClientError, OSError):
                await asyncio.sleep(0.1)
            seen.ended_at = time.time()

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    async def _direct(self, server: LocalServer, user: str, seen: Seen) -> None:
        client = self._clients[server.grpc] = self._clients.get(server.grpc) or Client(server.grpc)
        inputs = {"prompt_token_ids": seen.prompt, "max_tokens": seen.max_tokens, "account": "direct", "end_user": user}
        inputs |= {"stream": True, "ignore_eos": True, "return_log_probs": True}
        async with aclosing(client.stream(inputs)) as responses:
            async for response in responses:
                seen.tokens += response["output_log_probs"].size
                if "finish_reason" in response:
                    seen.usage = response["input_token_len"].item(), response["output_token_len"].item()
                elif seen.leaves:
                    seen.left = True
                    return

    async def _gateway(self, server: LocalServer, user: str, seen: Seen) -> None:
        body = {"model": "ensemble", "prompt": seen.prompt, "max_tokens": seen.max_tokens, "n": seen.n, "user": user}
        body |= {"logprobs": 0, "stream_options": {"include_usage": True}, "stream": True, "ignore_eos": True}
        headers = {"Authorization": f"Bearer {self.secrets[seen.account]}"}
        url = f"{server.openai}/v1/completions"
        async with self.session.post(url, json=body, headers=headers) as reply:
            self.over_budget += reply.status == 429 and b"insufficient_quota" in await reply.read()
            reply.raise_for_status()
            async for line in reply.content:
                if not (line.startswith(b"data: {") and line.endswith(b"\n")):
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise RequestError(event["error"]["message"])
                seen.tokens += sum(len(choice["logprobs"]["tokens"]) for choice in event["choices"])
                if usage := event["usage"]:
                    seen.usage = usage["prompt_tokens"], usage["completion_tokens"]
                elif seen.leaves:
                    seen.left = True
                    return
