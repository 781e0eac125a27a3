"""schemathesis on the routes that take a body."""

import json
import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.gateway.support import CHAT, COMPLETIONS, EMBEDDINGS, says
from tests.gateway.typed_events import COUNT_TOKENS, INPUT_TOKENS, MESSAGES, RESPONSES, read_answer

pytestmark = pytest.mark.slow

OPENAI = {CHAT: {"messages": says("Hi")}, COMPLETIONS: {"prompt": "Hi"}, EMBEDDINGS: {"input": "Hi"}}
CONVERSATIONS = {
    RESPONSES: {"input": "Hi", "max_output_tokens": 4},
    INPUT_TOKENS: {"input": "Hi"},
    MESSAGES: {"messages": says("Hi"), "max_tokens": 4},
    COUNT_TOKENS: {"messages": says("Hi")},
}


def fuzz(api, path, valid, limits, check_success, examples):
    """Gives the statuses that came, of which none is a 5xx. `limits` are fields that keep every answer short."""
    operation = schemathesis.openapi.from_url(f"{api.url}/openapi.json")[path]["POST"]
    examples, statuses = int(os.environ.get("FUZZ_EXAMPLES", examples)), set()

    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    def check(case):
        bodies = [case.body]
        if isinstance(case.body, dict):  # one bad field would hide all the others, so each also goes alone
            bodies += [valid | {name: value} for name, value in case.body.items()]
            bodies = [body | {"model": "ensemble"} | limits for body in bodies]
        for body in bodies:
            answer = api.send(path, body if isinstance(body, bytes) else json.dumps(body, default=str)).getresponse()
            statuses.add(answer.status)
            assert answer.status < 500, answer.read()
            if answer.status == 200:
                check_success(body, answer)

    check()
    return statuses


@pytest.mark.parametrize("path", OPENAI)
def test_no_body_gets_a_500_or_a_stream_that_fails(narrow, path):
    def check_success(body, answer):
        assert b'data: {"error"' not in answer.read()

    limits = {} if path == EMBEDDINGS else {"max_completion_tokens": 4}
    statuses = fuzz(narrow, path, OPENAI[path], limits, check_success, examples=20)
    assert statuses >= {400, 404 if path == EMBEDDINGS else 200}


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_no_body_gets_a_500_or_an_answer_outside_the_packages_types(api, path):
    def check_success(body, answer):
        if path in (RESPONSES, MESSAGES):
            assert read_answer(path, answer, body.get("stream"))["usage"]

    limits = {name: value for name, value in CONVERSATIONS[path].items() if name.startswith("max_")}
    assert fuzz(api, path, CONVERSATIONS[path], limits, check_success, examples=10) >= {200, 400}
