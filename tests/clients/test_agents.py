"""Agent frameworks on their defaults, over Responses and Messages. The parrot replies with what it was last told."""

import json

import pytest

from tests.gateway.conftest import PARROT_TEMPLATE
from tests.harness import serve

JASON = {"name": "Jason", "age": 25}
ANSWER = "Oslo: rain in Oslo"  # the parrot's, to a result: the call's city and what the tool returned
streams = pytest.mark.parametrize("stream", [False, True])


def calls(name, arguments):
    return f"<think>A tool knows.</think><tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


WEATHER = calls("weather", {"city": "Oslo"})


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "parrot.jinja"
    template.write_text(PARROT_TEMPLATE)
    with serve("--engine", "replay", "--chat-template", template, "--replay-step-ms", 1) as server:
        yield server


@pytest.fixture
def run(agents, parrot):
    agents("defaults.point_at", parrot.openai)
    return lambda name, *arguments, **options: agents(f"defaults.{name}", *arguments, **options)


@streams
@pytest.mark.parametrize("client", ["agents_sdk", "pydantic_ai_agent"])
def test_a_whole_tool_loop(run, client, stream):
    assert run(client, WEATHER, stream, typed=False) == ANSWER


@streams
@pytest.mark.parametrize(
    ("client", "reply"), [("agents_sdk", json.dumps(JASON)), ("pydantic_ai_agent", calls("final_result", JASON))]
)
def test_a_typed_result(run, client, reply, stream):
    assert run(client, reply, stream, typed=True) == JASON


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_instructor(run, api):
    assert run("with_instructor", api, calls("Person", JASON)) == JASON


@streams
def test_the_anthropic_packages_tool_runner(run, stream):
    assert run("anthropic_tool_runner", WEATHER, stream) == ANSWER


@streams
def test_langchain_with_use_responses_api(current, parrot, tokenizer, stream):
    assert current("chain.tool_loop", f"{parrot.openai}/v1", WEATHER, stream) == [
        ANSWER,
        len(tokenizer.encode(ANSWER)) + 1,
    ]
