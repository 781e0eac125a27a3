"""tritonclient over HTTP and gRPC, sync and asyncio."""

import asyncio
from functools import partial

import numpy as np
import pytest
from tritonclient import grpc, http
from tritonclient.grpc import aio as grpc_aio
from tritonclient.http import aio as http_aio
from tritonclient.utils import InferenceServerException

from tests.clients.prompts import OUTLASTS_DEADLINE, PROMPT, TOKENS, TOO_LONG
from tests.harness import Answer, Refused

pytestmark = pytest.mark.timeout(120, func_only=True)
TYPES = {"text_input": "BYTES", "max_tokens": "INT32", "num_top_log_probs": "INT32", "stream": "BOOL"}
READ = (
    "text_output",
    "input_token_len",
    "output_token_len",
    "finish_reason",
    "output_ids",
    "output_log_probs",
    "top_ids",
)


def tensors(protocol, shape, values):
    return [
        protocol.InferInput(name, shape, TYPES[name]).set_data_from_numpy(
            np.full(shape, value, protocol.triton_to_np_dtype(TYPES[name]))
        )
        for name, value in values.items()
    ]


def joined(results):
    return Answer([{name: a for name in READ if (a := r.as_numpy(name)) is not None} for r in results])


def infer(protocol, port, server, **values):
    with protocol.InferenceServerClient(f"127.0.0.1:{server.ports[port]}") as client:
        return joined([client.infer("ensemble_sync", tensors(protocol, [1], values))])


def infer_aio(protocol, module, port, server, **values):
    async def call():
        async with module.InferenceServerClient(f"127.0.0.1:{server.ports[port]}") as client:
            return joined([await client.infer("ensemble_sync", tensors(protocol, [1], values))])

    return asyncio.run(call())


def stream(server, **values):
    return server.generate(stream=True, **values)


def stream_aio(server, **values):
    async def requests():
        yield {"model_name": "ensemble", "inputs": tensors(grpc, [1, 1], values | {"stream": True})}

    async def call():
        async with grpc_aio.InferenceServerClient(server.grpc) as client:
            return [pair async for pair in client.stream_infer(requests())]

    results, errors = zip(*asyncio.run(call()), strict=True)
    if errors[-1]:
        raise errors[-1]
    return joined(results)


ROUTES = {
    "http": partial(infer, http, "http"),
    "http-aio": partial(infer_aio, http, http_aio, "http"),
    "grpc": partial(infer, grpc, "grpc"),
    "grpc-aio": partial(infer_aio, grpc, grpc_aio, "grpc"),
    "grpc-stream": stream,
    "grpc-stream-aio": stream_aio,
}
routes = pytest.mark.parametrize("ask", ROUTES.values(), ids=ROUTES)


@routes
def test_usage_and_logprob_tensors(ask, smol, greedy):
    expected = greedy(PROMPT, TOKENS)
    answer = ask(smol, text_input=PROMPT, max_tokens=TOKENS, num_top_log_probs=2)
    assert (answer.text, answer.finish_reason) == (expected.text, "length")
    assert [answer.last("input_token_len"), answer.last("output_token_len")] == expected.usage
    assert answer.ids == answer["top_ids"][::2] == expected.ids
    assert answer.log_probs == pytest.approx(expected.log_probs, abs=1e-3)


@routes
def test_a_refusal_raises_with_its_reason(ask, smol):
    with pytest.raises((InferenceServerException, Refused), match="8192"):
        ask(smol, text_input=TOO_LONG)


@routes
def test_a_late_failure_raises(ask, failing):
    with pytest.raises((InferenceServerException, Refused), match="deadline"):
        ask(failing, text_input=OUTLASTS_DEADLINE)
