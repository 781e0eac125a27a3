"""llama-index-llms-nvidia-triton, current."""

import pytest

from tests.clients.prompts import ENDS_ITSELF, OUTLASTS_DEADLINE, PROMPT, TOKENS, TOO_LONG
from tests.clients.worker import Raised

methods = pytest.mark.parametrize("method", ["complete", "stream_complete", "chat", "stream_chat"])


@pytest.fixture
def ask(current):
    return lambda server, method, prompt, **more: current(
        "llama.triton", method, prompt, server_url=server.grpc, **more
    )


@methods
@pytest.mark.parametrize("tokens", [2, 3, TOKENS])
def test_no_token_is_lost_at_the_limit(ask, smol, greedy, method, tokens):
    prompt = f"user: {PROMPT}\nassistant: " if "chat" in method else PROMPT
    expected = greedy(prompt, tokens)
    assert len(expected.ids) == tokens
    assert ask(smol, method, PROMPT, tokens=tokens) == expected.text


@pytest.mark.parametrize("spare", [0, 1, 90])
def test_an_answer_that_ends_itself(ask, smol, greedy, spare):
    expected = greedy(ENDS_ITSELF, 40)
    assert ask(smol, "stream_complete", ENDS_ITSELF, tokens=len(expected.ids) + spare) == expected.text


def test_load_model(ask, smol, greedy):
    answer = ask(smol, "complete", PROMPT, tokens=TOKENS, triton_load_model_call=True)
    assert answer == greedy(PROMPT, TOKENS).text


def test_beams_go_with_the_clients_other_defaults(ask, smol, greedy):
    prompt = "The old bridge"
    expected = greedy(prompt, 6, num_beams=3).text
    assert expected != greedy(prompt, 6).text
    assert ask(smol, "complete", prompt, tokens=6, beam_width=3) == expected


@methods
def test_a_refusal_raises_with_its_reason(ask, smol, method):
    with pytest.raises(Raised, match=r"InferenceServerException.*8192"):
        ask(smol, method, TOO_LONG)


@pytest.mark.parametrize("method", ["complete", "stream_complete"])
def test_a_late_failure_raises(ask, failing, method):
    with pytest.raises(Raised, match=r"InferenceServerException.*deadline"):
        ask(failing, method, OUTLASTS_DEADLINE, tokens=900)
