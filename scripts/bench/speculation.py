"""What speculation gains and costs: SmolLM2 on `openvino`, beside a server with `--speculate off`."""

import json
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import count

from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.gateway.upstream.client import Client

_PASSAGE = (
    "The ferry leaves the north quay at seven every morning, unless the wind is above force six. Foot passengers "
    "board first, and cars follow in the order of their arrival. The crossing takes fifty minutes in summer and "
    "a little over an hour in winter, when the captain keeps well clear of the sandbank. Tickets are sold on board. "
    "Dogs travel free, but they have to stay on the upper deck and on a lead."
)
_QUESTIONS = ("Why is the sky blue?", "Tell me a story about a lighthouse keeper.", "How do I bake bread?")
# Each kind of answer, with its prompts, its options and its target.
_KINDS: dict[str, tuple[tuple[str, ...], dict[str, object], float]] = {
    "an answer that repeats its prompt": ((f"Repeat this text word for word:\n\n{_PASSAGE}",), {}, 2),
    "greedy answers that do not": (_QUESTIONS, {}, 0.97),
    "sampled answers that do not": (_QUESTIONS, {"temperature": 1.0}, 0.97),
}


async def run(results: Results) -> None:
    flags = "--engine=openvino", f"--model={DEFAULT_MODEL}"
    with LocalServer(*flags, gateway=False) as default, LocalServer(*flags, "--speculate=off", gateway=False) as plain:
        async with aclosing(Client(default.grpc)) as first, aclosing(Client(plain.grpc)) as second:
            for title, (prompts, options, target) in _KINDS.items():
                sides = {"on": _side(first, prompts, options), "off": _side(second, prompts, options)}
                on, off = (await results.in_turn(f"speculation, {title}", sides, times=6)).values()
                gains = ratios([seconds for seconds, _ in off], [seconds for seconds, _ in on])
                results.add(Figure(f"speculation, {title}: against --speculate off", gains, "times", target))
                same = [ours == theirs for (_, ours), (_, theirs) in zip(on, off, strict=True)]
                results.add(Figure(f"speculation, {title}: the same ids", [100 * sum(same) / len(same)], "%", 100))


def _side(
    client: Client, prompts: tuple[str, ...], options: dict[str, object]
) -> Callable[[], Awaitable[tuple[float, list[int]]]]:
    """Each round gives an answer's time, its prefill included, and its ids. No round finds a prompt in the cache."""
    rounds = count()

    async def one_round() -> tuple[float, list[int]]:
        number = next(rounds)
        messages = json.dumps([{"role": "user", "content": prompts[number % len(prompts)]}])
        inputs = {"messages": messages, "max_tokens": 80, "return_log_probs": True, "seed": number} | options
        start = time.perf_counter()
        (answer,) = await client.generate(inputs | {"cache_salt": f"{options} {number}"})
        return time.perf_counter() - start, answer["output_ids"].ravel().tolist()

    return one_round
