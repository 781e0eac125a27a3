"""Requests of Triton's own OpenAI frontend and of openai_trtllm, rebuilt with the types that they send."""

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor

from tests.clients.prompts import ENDS_ITSELF, PROMPT, TOKENS, TOO_LONG

CONTENTS = {"BYTES": "bytes", "BOOL": "bool", "FP32": "fp32", "INT32": "int", "UINT32": "uint", "UINT64": "uint64"}
streams = pytest.mark.parametrize("stream", [False, True])


def request(tensors, outputs=(), model="ensemble"):
    """Values travel as typed contents, where tritonclient always sends raw bytes."""
    message = service_pb2.ModelInferRequest(model_name=model, id="7", outputs=[{"name": n} for n in outputs])
    for name, (datatype, *values) in tensors.items():
        contents = {f"{CONTENTS[datatype]}_contents": [v.encode() if isinstance(v, str) else v for v in values]}
        message.inputs.add(name=name, datatype=datatype, shape=[1, len(values)], contents=contents)
    return message


def exchange(server, *requests):
    """Every message until the server closes the stream."""
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return list(stub.ModelStreamInfer(iter(requests), timeout=120))


def raw(message, name):
    assert not message.error_message
    names = [output.name for output in message.infer_response.outputs]
    return message.infer_response.raw_output_contents[names.index(name)]


def text(messages):
    """Each message must have exactly one string, and it must be valid UTF-8."""
    return "".join(deserialize_bytes_tensor(raw(m, "text_output")).item().decode() for m in messages)


def counts(messages, name):
    return [np.frombuffer(raw(message, name), np.int32).item() for message in messages]


def frontend(prompt, stream, max_tokens=TOKENS, **more):
    return request(
        {
            "text_input": ("BYTES", prompt),
            "stream": ("BOOL", stream),
            "max_tokens": ("INT32", max_tokens),
            "temperature": ("FP32", 0),
            "top_p": ("FP32", 1),
            "frequency_penalty": ("FP32", 0),
            "presence_penalty": ("FP32", 0),
            "return_num_input_tokens": ("BOOL", True),
            "return_num_output_tokens": ("BOOL", True),
        }
        | more
    )


def openai_trtllm(prompt, stream, **more):
    tensors = {
        "text_input": ("BYTES", prompt),
        "bad_words": ("BYTES", ""),
        "stop_words": ("BYTES", "</s>"),
        "max_tokens": ("INT32", TOKENS),
        "beam_width": ("INT32", 1),
        "top_p": ("FP32", 1),
        "temperature": ("FP32", 0),
        "presence_penalty": ("FP32", 0),
        "stream": ("BOOL", stream),
    }
    return request(tensors | more, ["text_output"])


@streams
@pytest.mark.parametrize(("prompt", "limit"), [(PROMPT, TOKENS), (ENDS_ITSELF, 40)], ids=["length", "stop"])
def test_the_frontend_sums_to_the_true_count(smol, greedy, stream, prompt, limit):
    messages = exchange(smol, frontend(prompt, stream, limit))
    usage = [counts(messages, "num_input_tokens")[0], sum(counts(messages, "num_output_tokens"))]
    assert (text(messages), usage) == (greedy(prompt, limit).text, greedy(prompt, limit).usage)
    assert (len(messages) > 1) == stream


@streams
@pytest.mark.parametrize("seed", ["seed", "random_seed"])
def test_the_frontend_with_echo_stop_and_seed(smol, greedy, tokenizer, stream, seed):
    more = {"exclude_input_in_output": ("BOOL", False), "stop_words": ("BYTES", "nine", "five"), seed: ("UINT64", 3)}
    messages, whole = exchange(smol, frontend(PROMPT, stream, **more)), greedy(PROMPT, TOKENS)
    assert text(messages) == PROMPT + whole.text[: whole.text.index("five")]
    assert sum(counts(messages, "num_output_tokens")) == whole.ids.index(*tokenizer.encode(" five")) + 1


def test_the_frontend_with_a_tools_schema(smol):
    guide = {
        "guided_decoding_guide_type": ("BYTES", "json_schema"),
        "guided_decoding_guide": ("BYTES", '{"enum": [41]}'),
    }
    assert text(exchange(smol, frontend(PROMPT, False, **guide))).strip() == "41"


@streams
@pytest.mark.parametrize("more", [{}, {"random_seed": ("UINT64", 3)}], ids=["unseeded", "seeded"])
def test_openai_trtllm(smol, greedy, stream, more):
    messages = exchange(smol, openai_trtllm(PROMPT, stream, **more))
    assert {len(message.infer_response.raw_output_contents) for message in messages} == {1}
    assert text(messages) == greedy(PROMPT, TOKENS).text


@pytest.mark.parametrize("client", [frontend, openai_trtllm])
def test_a_refusal_closes_the_stream(smol, client):
    (message,) = exchange(smol, client(TOO_LONG, True))
    assert "8192" in message.error_message


@pytest.mark.parametrize("model", ["tensorrt_llm", "ensemble"])
def test_a_stop_request_leaves_the_open_generation_of_its_id_alone(smol, greedy, model):
    stop = {
        "input_ids": ("INT32", 0),
        "input_lengths": ("INT32", 0),
        "request_output_len": ("UINT32", 0),
        "stop": ("BOOL", True),
    }
    messages = exchange(smol, frontend(PROMPT, True), request(stop, model=model))
    answers = [message for message in messages if not message.error_message]
    assert (text(answers), len(messages) - len(answers)) == (greedy(PROMPT, TOKENS).text, 1)
