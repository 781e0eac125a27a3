"""Input data for perf_analyzer, with prompts and outputs of chosen lengths."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from triton_tally.gateway.upstream.client import Client
from triton_tally.gateway.upstream.discovery import pointed_at
from triton_tally.protocol.description import ServerDescription
from triton_tally.runtime.errors import TallyError

# Common enough to be one token each in any tokenizer for English, so no tokenizer is needed here.
_WORDS = """time year people way day man thing woman life child world school state family group country
hand part place case week company system program question work night point home water room mother area money
story fact month book eye job word business issue side kind head house service friend father power hour game
line end member law car city name team"""


@dataclass(frozen=True)
class Workload:
    model: str  # its decoupled ensemble
    server: ServerDescription
    words: int
    output_tokens: int

    def data(self, requests: int) -> dict[str, Any]:
        """No prompt is ever sent twice, in this run or another, or the prefix cache would be measured."""
        fixed = {"max_tokens": [self.output_tokens], "ignore_eos": [True], "stream": [True]}
        return {"data": [{"text_input": [_prompt(self.words)], **fixed} for _ in range(requests)]}


async def fit(url: str, prompt_tokens: int, output_tokens: int) -> Workload:
    """Learns from one request, which also warms the server up, how many tokens it adds to a prompt."""
    async with aclosing(Client(url)) as connection:
        client = await pointed_at(connection, None)
        server = await asyncio.wait_for(client.describe(), 30)
        if prompt_tokens + output_tokens > server.context_length:
            raise TallyError(
                f"--prompt-tokens plus --output-tokens must be at most the model's context, "
                f"{server.context_length}, got {prompt_tokens + output_tokens}"
            )
        words = min(prompt_tokens, 8)
        (response,) = await client.generate({"text_input": _prompt(words), "max_tokens": 2})
    added = response["input_token_len"].item() - words
    return Workload(client.model, server, max(1, prompt_tokens - added), output_tokens)


def _prompt(words: int) -> str:
    return "".join(f" {word}" for word in random.choices(_WORDS.split(), k=words))
