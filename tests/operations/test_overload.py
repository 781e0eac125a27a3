"""A deadline, a cancel, and one request that is huge."""

import re

import anthropic
import openai
import pytest

from tests.gateway.support import COMPLETIONS, Api, says
from tests.gateway.typed_events import anthropic_client
from tests.harness import refused, serve, wait_for

ENDLESS = {"text_input": "one two", "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def hurried():
    with serve("--engine=replay", "--replay-step-ms=5", env={"TALLY_DEADLINE_SECONDS": "1"}) as server:
        yield server


def test_a_deadline_ends_a_request_with_an_error_and_counts_what_it_was_sent(hurried):
    before = hurried.metrics()
    call, responses = hurried.call(**ENDLESS), []
    with refused("deadline", showing="deadline_seconds, 1"):
        while True:
            responses.append(call.next()[0])
    assert not any("finish_reason" in response for response in responses)
    metrics = {name: value - before[name] for name, value in hurried.metrics().items()}
    assert metrics["tally_generation_tokens_total"] == responses[-1]["output_token_len"].item()
    assert (metrics['tally_requests_total{finish_reason="error"}'], metrics["tally_requests_running"]) == (1, 0)
    status, body = hurried.post("ensemble_sync/generate", ENDLESS)
    assert status != 200
    assert b"[deadline]" in body


def test_at_the_gateway_a_deadline_is_an_error_event_or_a_status(hurried):
    api, long = Api(hurried.openai), {"prompt": "Hi", "ignore_eos": True, "max_tokens": 8000}
    whole = api.send(COMPLETIONS, long)
    stream = api.client.completions.create(model="ensemble", prompt="Hi", stream=True, extra_body=long)
    endless = {"model": "ensemble", "stream": True, "extra_body": {"ignore_eos": True}}
    response = api.client.responses.create(input="Hi", **endless)
    message = anthropic_client(api).messages.create(messages=says("Hi"), max_tokens=8000, **endless)
    with pytest.raises(openai.APIError) as caught:
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    assert caught.value.code == "deadline"
    assert whole.getresponse().status == 504
    for others, kind in ((response, openai.APIError), (message, anthropic.APIStatusError)):
        with pytest.raises(kind, match="deadline_seconds") as caught:
            list(others)
        assert caught.value.body["usage"]["output_tokens"] > 0


def test_the_engine_stops_within_two_responses_of_a_cancel():
    with serve("--engine=replay", "--replay-step-ms=300", gateway=False) as server:
        call = server.call(**ENDLESS)
        call.next()
        call.cancel()
        wait_for(lambda: server.metrics()['tally_requests_total{finish_reason="cancelled"}'])
        assert server.metrics()["tally_generation_tokens_total"] <= 1 + 2


def test_a_huge_prompt_is_read_only_until_it_cannot_fit_and_stays_out_of_the_log(replay):
    text = "sesame 1 " * 440_000
    for field, prompt in {"text_input": text, "messages": says(text)}.items():
        with refused("invalid_request", field, code="context_length_exceeded", showing="8192 tokens") as refusal:
            replay.generate(**{field: prompt})
        assert 8192 < int(re.search(r"at least (\d+)", str(refusal.value))[1]) < 3 * 8192
    with refused("invalid_request", "messages", showing="sesame"):
        replay.generate(messages='["sesame"]')
    assert "sesame" not in replay.log
