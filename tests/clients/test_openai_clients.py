"""Frameworks that reach the gateway through OpenAI's API."""

import pytest

from tests.clients.prompts import QUESTION, TOO_LONG
from tests.clients.worker import Raised

FOXES = "Repeat this: 🦊 fox 🦊 fox"
clients = pytest.mark.parametrize("client", ["litellm", "langchain", "llama-index"])
streams = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def ask(current, smol):
    def ask(client, prompt, stream, max_tokens=40):
        url, options = f"{smol.openai}/v1", {"stream": stream, "max_tokens": max_tokens, "top_logprobs": 2}
        if client != "litellm":
            return current("chain.openai" if client == "langchain" else "llama.openai", url, prompt, **options)
        if stream:
            options["stream_options"] = {"include_usage": True}
        options |= {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "logprobs": True}
        return current("lite.completion", model="openai/ensemble", api_base=url, api_key="unused", **options)

    return ask


@pytest.fixture
def chat(tokenizer):
    return lambda prompt: tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )


@clients
@streams
@pytest.mark.parametrize(
    ("prompt", "limit", "part"), [(QUESTION, 40, "Oslo"), (FOXES, 12, "🦊")], ids=["end id", "split characters"]
)
def test_usage_and_logprobs_are_the_servers(ask, greedy, chat, client, stream, prompt, limit, part):
    """Both answers have tokens that leave no text of their own."""
    expected, answer = greedy(chat(prompt), limit), ask(client, prompt, stream, limit)
    assert part in expected.text
    assert (answer["text"], answer["usage"]) == (expected.text, expected.usage)
    entries = answer["logprobs"]
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected.log_probs, abs=1e-3)
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == expected.text
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_llama_index_parses_the_alternatives(ask, greedy, chat):
    best = [row[0] for row in ask("llama-index", QUESTION, False)["alternatives"]]
    assert best == pytest.approx(greedy(chat(QUESTION), 40).log_probs, abs=1e-3)


@clients
@streams
def test_a_refusal_raises_with_its_reason(ask, client, stream):
    with pytest.raises(Raised, match="8192"):
        ask(client, TOO_LONG, stream)
