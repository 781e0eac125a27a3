"""The first token after a photo: SmolVLM on `openvino`, beside transformers in float32 with the same tiles."""

import asyncio
import base64
import json
import time
from contextlib import aclosing
from io import BytesIO
from itertools import count, pairwise
from statistics import median
from typing import Any

from matplotlib.cbook import get_sample_data
from PIL import Image

from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.gateway.upstream.client import Client

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZE = 1536, 2048  # 12 tiles and an overview
_QUESTIONS = "Who is in this photo?", "What is behind her?"


async def run(results: Results) -> None:
    file = BytesIO()
    Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize(_SIZE).save(file, "JPEG", quality=90)
    url, peer, rounds = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}", _Transformers(), count()
    with LocalServer("--engine=openvino", f"--model={_MODEL}", gateway=False) as server:
        async with aclosing(Client(server.grpc)) as client:

            async def ask(question: str, salt: str) -> tuple[float, float]:
                inputs = {"messages": json.dumps(_chat(url, question)), "max_tokens": 1, "cache_salt": salt}
                start = time.perf_counter()
                (answer,) = await client.generate(inputs | {"return_log_probs": True})
                return time.perf_counter() - start, answer["output_log_probs"].item()

            async def tally() -> tuple[float, ...]:
                salt, before = str(next(rounds)), _cpu_seconds(server)  # so that no cache has the photo
                first, used = await ask(_QUESTIONS[0], salt), _cpu_seconds(server) - before
                return *first, used, (await ask(_QUESTIONS[1], salt))[0]

            async def transformers() -> tuple[float, ...]:
                before = time.process_time()
                return *peer.first_token(_chat(url, _QUESTIONS[0])), time.process_time() - before

            # A round takes many seconds, beside which what is done at first use does not show.
            runs = await results.in_turn("a photo", {"Tally": tally, "transformers": transformers}, warm_up=False)
            alone, beside = await _gaps(client), await _gaps(client, asyncio.create_task(ask(_QUESTIONS[0], "beside")))
    (first, ours, cpu, second), (peers, theirs, peers_cpu) = (zip(*side, strict=True) for side in runs.values())
    errors = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    for figure in (
        Figure("a photo: time to the first token", first, "s"),
        Figure("a photo: time to the first token, of transformers'", ratios(first, peers), "times", at_most=0.5),
        Figure("a photo: CPU time to the first token", cpu, "s"),
        Figure("a photo: CPU time to the first token, of transformers'", ratios(cpu, peers_cpu), "times"),
        Figure("a photo: a second question, of the first", ratios(second, first), "times", at_most=0.2),
        Figure("a photo: error of the first token's logprob", errors, at_most=1e-3),
        Figure("a stream alone: median time between tokens", [1000 * median(alone)], "ms"),
        Figure("a stream beside a photo: median time between tokens", [1000 * median(beside)], "ms"),
        Figure("a stream beside a photo: longest time between tokens", [1000 * max(beside)], "ms"),
    ):
        results.add(figure)


async def _gaps(client: Client, other: "asyncio.Task[Any] | None" = None) -> list[float]:
    """The seconds between a stream's responses: until `other` has ended, or else for 64 tokens."""
    times, inputs = [], {"text_input": "Once upon a time", "temperature": 1.0, "ignore_eos": True, "stream": True}
    async with aclosing(client.stream(inputs | {"max_tokens": None if other else 64})) as responses:
        async for _ in responses:
            times.append(time.perf_counter())
            if other and other.done():
                break
    return [later - earlier for earlier, later in pairwise(times)]


def _cpu_seconds(server: LocalServer) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.family())


def _chat(url: str, question: str) -> list[dict[str, Any]]:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


class _Transformers:
    def __init__(self) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self._processor = AutoProcessor.from_pretrained(_MODEL)
        self._model = AutoModelForImageTextToText.from_pretrained(_MODEL, dtype="float32").eval()

    def first_token(self, messages: list[dict[str, Any]]) -> tuple[float, float]:
        """The seconds from the chat to that token, and its logprob."""
        start = time.perf_counter()
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self._processor.apply_chat_template(messages, **options)
        output = self._model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        return time.perf_counter() - start, output.logits[0].log_softmax(-1).max().item()
