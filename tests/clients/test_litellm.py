"""LiteLLM's `triton/` provider."""

import json

import numpy as np
import pytest

from tests.clients.prompts import ENDS_ITSELF, OUTLASTS_DEADLINE, PROMPT, TOKENS, TOO_LONG
from tests.clients.worker import Raised

GENERATE, INFER = "ensemble/generate", "ensemble_sync/infer"
both = pytest.mark.parametrize("function", ["completion", "acompletion"])
routes = pytest.mark.parametrize(("route", "stream"), [(GENERATE, False), (GENERATE, True), (INFER, False)])


@pytest.fixture
def ask(current):
    def ask(server, route, prompt, function="completion", **options):
        messages = [{"role": "user", "content": prompt}]
        url = f"{server.http}/v2/models/{route}"
        return current(f"lite.{function}", model="triton/plain", messages=messages, api_base=url, **options)

    return ask


@pytest.fixture
def embed(current):
    def embed(server, function, texts):
        url = f"{server.http}/v2/models/embeddings/infer"
        return current(f"lite.{function}", model="triton/embeddings", input=texts, api_base=url)

    return embed


@both
@routes
def test_greedy_text(ask, smol, greedy, function, route, stream):
    answer = ask(smol, route, PROMPT, function, stream=stream, max_tokens=TOKENS)
    assert answer["text"] == greedy(PROMPT, TOKENS).text
    assert "🦊" in answer["text"]


@routes
def test_max_completion_tokens_wins_over_the_default_sent_with_it(ask, smol, greedy, route, stream):
    assert ask(smol, route, PROMPT, stream=stream, max_completion_tokens=5)["text"] == greedy(PROMPT, 5).text


@pytest.mark.parametrize(("limit", "reason"), [(3, "length"), (40, "stop")])
def test_a_stream_has_the_servers_finish_reason(ask, smol, greedy, limit, reason):
    answer = ask(smol, GENERATE, ENDS_ITSELF, stream=True, max_tokens=limit)
    assert (answer["text"], answer["finish_reasons"]) == (greedy(ENDS_ITSELF, limit).text, [reason])


@routes
def test_allowed_parameters_arrive(ask, smol, greedy, route, stream):
    options = {"temperature": 2.0, "top_p": 0.95, "seed": 7}
    answer = ask(smol, route, PROMPT, stream=stream, max_tokens=TOKENS, allowed_openai_params=[*options], **options)
    assert answer["text"] == smol.generate(text_input=PROMPT, max_tokens=TOKENS, **options).text
    assert answer["text"] != greedy(PROMPT, TOKENS).text


@pytest.mark.parametrize(("route", "stop"), [(GENERATE, ["five", "nine"]), (INFER, "five")])
def test_stop_strings_arrive(ask, smol, greedy, route, stop):
    whole = greedy(PROMPT, TOKENS).text
    answer = ask(smol, route, PROMPT, max_tokens=TOKENS, stop=stop, allowed_openai_params=["stop"])
    assert answer["text"] == whole[: whole.index("five")]


@both
@routes
def test_a_refusal_raises_with_its_reason(ask, smol, function, route, stream):
    with pytest.raises(Raised, match="8192"):
        ask(smol, route, TOO_LONG, function, stream=stream)


@both
@pytest.mark.parametrize("route", [GENERATE, INFER])
def test_a_late_failure_raises(ask, failing, function, route):
    with pytest.raises(Raised, match="deadline"):
        ask(failing, route, OUTLASTS_DEADLINE, function, max_tokens=900)


@both
def test_a_late_failure_ends_a_stream(ask, failing, function):
    """LiteLLM skips an error event, so only an error that comes before the first token raises."""
    try:
        assert 0 < len(ask(failing, GENERATE, OUTLASTS_DEADLINE, function, stream=True, max_tokens=900)["text"]) < 900
    except Raised as error:
        assert "deadline" in str(error)


@pytest.mark.parametrize("function", ["embedding", "aembedding"])
@pytest.mark.parametrize("texts", [["A fox."], ["A fox.", "Ein Fuchs 🦊", "Tax law"]])
def test_embeddings(embed, smol, function, texts):
    body = {"inputs": [{"name": "input_text", "datatype": "BYTES", "shape": [len(texts)], "data": texts}]}
    (output,) = json.loads(smol.post("embeddings/infer", body)[1])["outputs"]
    expected = np.reshape(output["data"], (len(texts), 384))
    assert np.array(embed(smol, function, texts)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("function", ["embedding", "aembedding"])
def test_embeddings_without_a_model_say_how_to_add_one(embed, failing, function):
    with pytest.raises(Raised, match="--embedding-model"):
        embed(failing, function, ["A fox."])


def test_the_2024_request_to_generate(smol, greedy):
    parameters = {"max_tokens": TOKENS, "bad_words": [""], "stop_words": [""]}
    status, body = smol.post(GENERATE, {"text_input": PROMPT, "parameters": parameters})
    assert (status, json.loads(body)["text_output"]) == (200, greedy(PROMPT, TOKENS).text)


def test_the_2024_request_to_infer(smol, greedy):
    values = {"text_input": PROMPT, "max_tokens": TOKENS, "bad_words": "", "stop_words": ""}
    inputs = [
        {"name": name, "shape": [1], "datatype": "INT32" if name == "max_tokens" else "BYTES", "data": [value]}
        for name, value in values.items()
    ]
    status, body = smol.post(INFER, {"inputs": inputs})
    assert (status, json.loads(body)["outputs"][0]["data"]) == (200, [greedy(PROMPT, TOKENS).text])
