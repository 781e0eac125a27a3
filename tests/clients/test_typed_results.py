"""instructor and pydantic-ai on the default model, whose template ignores tools."""

import pytest

PROMPT = "Extract the person: Jason is 25 years old."


def is_jason(person):
    """So small a model may copy more than the name, or change its case."""
    return person["name"].lower().startswith("jason") and person["age"] == 25


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", ["instructor", "pydantic_ai"])
def test_a_typed_result(agents, smol, client, stream):
    assert is_jason(agents(f"typed.with_{client}", f"{smol.openai}/v1", PROMPT, stream))


def test_a_retry_sends_the_call_and_the_complaint_back(agents, smol):
    first, second = agents("typed.with_a_retry", f"{smol.openai}/v1", PROMPT)
    assert is_jason(first)
    assert second.keys() == {"name", "age"}


def test_an_agent_with_a_strict_tool_may_answer_in_text(agents, smol):
    assert "Paris" in agents("typed.with_a_tool", f"{smol.openai}/v1", "What is the capital of France?")
