"""llama-index 0.9.48 (`complete`, `chat`) and langchain-nvidia-trt (`invoke`, `stream`)."""

import pytest

from tests.clients.prompts import ENDS_ITSELF, OUTLASTS_DEADLINE, PROMPT, TOKENS, TOO_LONG
from tests.clients.worker import Raised
from tests.harness import wait_for

methods = pytest.mark.parametrize("method", ["complete", "chat", "invoke", "stream"])


@pytest.fixture
def ask(legacy):
    def ask(server, method, prompts, **more):
        return legacy("legacy.ask", method, prompts, server_url=server.grpc, model_name="ensemble_legacy", **more)

    return ask


def sent(method, prompt):
    return f"user: {prompt}\nassistant: " if method == "chat" else prompt


@methods
def test_the_model_name_is_the_only_setting(ask, smol, greedy, method):
    assert ask(smol, method, [ENDS_ITSELF]) == [greedy(sent(method, ENDS_ITSELF), 100).text]


@methods
def test_stop_requests_change_no_answer_and_no_count(ask, smol, greedy, method):
    def counted():
        metrics = smol.metrics()
        return [metrics[f"tally_{name}_tokens_total"] for name in ("prompt", "generation")]

    expected = greedy(sent(method, PROMPT), TOKENS)
    smol.wait_until_idle()
    totals = [before + 3 * each for before, each in zip(counted(), expected.usage, strict=True)]
    assert ask(smol, method, [PROMPT] * 3, tokens=TOKENS) == [expected.text] * 3
    wait_for(lambda: counted() == totals, 20)


def error_of(method, reason):
    """LangChain's client takes the error for text, and trips over its type."""
    return {"invoke": "TypeError", "stream": "ValidationError"}.get(method, f"InferenceServerException.*{reason}")


@methods
def test_a_refusal_raises(ask, smol, method):
    with pytest.raises(Raised, match=error_of(method, "8192")):
        ask(smol, method, [TOO_LONG])


@methods
def test_a_late_failure_raises(ask, failing, method):
    with pytest.raises(Raised, match=error_of(method, "deadline")):
        ask(failing, method, [OUTLASTS_DEADLINE], tokens=900)
