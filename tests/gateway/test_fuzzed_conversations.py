"""schemathesis on the routes of Responses and Messages. What it gets must also fit the packages' types."""

import json
import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.gateway.support import says
from tests.gateway.typed_events import COUNT_TOKENS, INPUT_TOKENS, MESSAGES, RESPONSES, read_answer

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 10))
VALID = {
    RESPONSES: {"input": "Hi", "max_output_tokens": 4},
    INPUT_TOKENS: {"input": "Hi"},
    MESSAGES: {"messages": says("Hi"), "max_tokens": 4},
    COUNT_TOKENS: {"messages": says("Hi")},
}


@pytest.mark.parametrize("path", VALID)
def test_schemathesis_finds_no_500(api, path):
    operation = schemathesis.openapi.from_url(f"{api.url}/openapi.json")[path]["POST"]
    fixed = {"model": "ensemble"} | {name: value for name, value in VALID[path].items() if name.startswith("max_")}
    statuses = set()

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    def check(case):
        bodies = [case.body]
        if isinstance(case.body, dict):  # one bad field would hide all the others, so each also goes alone
            bodies = [body | fixed for body in (case.body, *(VALID[path] | dict([each]) for each in case.body.items()))]
        for body in bodies:
            answer = api.send(path, body if isinstance(body, bytes) else json.dumps(body, default=str)).getresponse()
            statuses.add(answer.status)
            if answer.status == 200 and path in (RESPONSES, MESSAGES):
                assert read_answer(path, answer, body.get("stream"))["usage"]
            else:
                assert answer.status < 500, answer.read()

    check()
    assert statuses >= {200, 400}
