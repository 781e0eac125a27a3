"""A full queue, a deadline, and one request that is huge."""

import re

import pytest

from tests.harness import Refused, serve, wait_for

ENDLESS = {"text_input": "one two", "ignore_eos": True, "stream": True}


def test_beyond_the_queue_requests_are_refused_and_admitted_ones_finish():
    with serve(
        "--engine=replay", "--replay-step-ms=5", "--max-batch-size=2", "--max-queue-size=3", gateway=False
    ) as server:
        blockers = [server.call(**ENDLESS) for _ in range(2)]
        wait_for(lambda: server.metrics()["tally_requests_running"] == 2)
        queued = [server.call(**ENDLESS, max_tokens=4) for _ in range(3)]
        wait_for(lambda: server.metrics()["tally_requests_waiting"] == 3)
        with pytest.raises(Refused, match=r"\[overloaded\].*max_queue_size 3"):
            server.generate(text_input="a")
        assert b"[overloaded]" in server.post("ensemble_sync/generate", {"text_input": "a"})[1]
        for blocker in blockers:
            blocker.cancel()
        assert [call.answer().text for call in queued] == ["one twoone two"] * 3
        assert server.generate(text_input="a").text == "a"


def test_a_deadline_ends_a_request_with_an_error_and_counts_what_it_was_sent():
    env = {"TALLY_DEADLINE_SECONDS": "1"}
    with serve("--engine=replay", "--replay-step-ms=5", env=env, gateway=False) as server:
        call, responses = server.call(**ENDLESS), []
        with pytest.raises(Refused, match=r"\[deadline\].*deadline_seconds, 1"):
            while True:
                responses.append(call.next()[0])
        assert not any("finish_reason" in response for response in responses)
        metrics = server.metrics()
        assert metrics["tally_generation_tokens_total"] == responses[-1]["output_token_len"].item()
        assert (metrics['tally_requests_total{finish_reason="error"}'], metrics["tally_requests_running"]) == (1, 0)
        status, body = server.post("ensemble_sync/generate", ENDLESS)
        assert status != 200
        assert b"[deadline]" in body


def test_the_engine_stops_within_two_responses_of_a_cancel():
    with serve("--engine=replay", "--replay-step-ms=300", gateway=False) as server:
        call = server.call(**ENDLESS)
        call.next()
        call.cancel()
        wait_for(lambda: server.metrics()['tally_requests_total{finish_reason="cancelled"}'])
        assert server.metrics()["tally_generation_tokens_total"] <= 1 + 2


def test_a_huge_prompt_is_read_only_until_it_cannot_fit_and_stays_out_of_the_log(replay):
    text = "sesame 1 " * 440_000
    for prompt in ({"text_input": text}, {"messages": [{"role": "user", "content": text}]}):
        with pytest.raises(Refused, match=r"must have from 1 to 8192 tokens.*got at least (\d+)") as refusal:
            replay.generate(**prompt)
        assert 8192 < int(re.search(r"at least (\d+)", str(refusal.value))[1]) < 3 * 8192
    with pytest.raises(Refused, match="sesame"):
        replay.generate(messages='["sesame"]')
    assert "sesame" not in replay.log
