"""What a request costs when it fails or is left, in the record and in the counters."""

import pytest

from tests.pipeline.test_dispatcher import WORD, Step, bills
from tests.pipeline.test_dispatcher import directory as directory
from triton_tally.protocol.acks import AckStatus
from triton_tally.protocol.billing import Billing, Grant
from triton_tally.protocol.engine import Update
from triton_tally.protocol.errors import DeadlineExceeded, InvalidRequest, RequestError, Unavailable


@pytest.fixture
def step(directory):
    """Whatever a test does, every record ends, and the counters then equal the records."""
    yield (step := Step(directory, batch_size=16, deadline_seconds=100))
    ended = step.recorder.ended
    assert sorted(record.id for record in ended) == sorted(step.recorder.written)
    assert [step.counts[f"tally_{name}_tokens_total"] for name in ("prompt", "cached", "generation")] == [
        sum(getattr(record, f"{name}_tokens") for record in ended) for name in ("prompt", "cached", "completion")
    ]


def from_gateway(step, *max_tokens, parts=None, buffered=True, **job):
    grants = [Grant("", part, parts or len(max_tokens), buffered=buffered) for part in range(len(max_tokens))]
    return [step.submit(n, group="g", billing=Billing(grant=g), **job) for n, g in zip(max_tokens, grants, strict=True)]


def cancel(step, error=None):
    step.cancel("g", billing=Billing(grant=Grant(error=error.tagged() if error else "")))


def in_the_engine(step):
    step.dispatcher.take([Update(max(step.engine.requests), error=RequestError("a bug"))])
    step.dispatcher.advance()


FAILURES = {
    "engine": (in_the_engine, "error"),
    "deadline": (lambda step: step.wait(101), "deadline"),
    "shutdown": (lambda step: step.dispatcher.fail_all(Unavailable("shutting down")), "interrupted"),
}


def test_a_prompt_and_its_cached_tokens_count_once_for_all_samples(step):
    step.submit(2, sequences=3)
    for cached in (0, 1):  # the later samples find the first one's prompt in the cache
        step.dispatcher.take([Update(key, [WORD] * 2, cached_tokens=cached) for key in step.engine.requests])
        step.postprocess()
    assert bills(step) == [("length", 1, 6)]


@pytest.mark.parametrize(("fail", "outcome"), FAILURES.values(), ids=FAILURES)
def test_an_answer_in_one_piece_that_fails_is_free(step, fail, outcome):
    step.submit(stream=False)
    step.run(5)
    fail(step)
    assert bills(step) == [(outcome, 0, 0)]


def test_an_answer_that_fails_in_postprocessing_is_free(step):
    step.submit(1, stream=False)
    step.run(1, status=AckStatus.FAILED)
    assert bills(step) == [("error", 0, 0)]


def test_a_stream_that_fails_costs_what_was_sent(step):
    client = step.submit()
    step.run(2)
    for _ in range(3):
        step.generate()  # postprocessing is behind, so these wait
    client.failing = 1
    step.postprocess()
    step.wait(1)
    assert bills(step) == [("interrupted", 1, sum(chunk.new_len for chunk in client.chunks))] == [("interrupted", 1, 3)]


@pytest.mark.parametrize(("fail", "outcome"), FAILURES.values(), ids=FAILURES)
def test_a_buffered_answer_that_fails_is_free_with_the_prompts_that_had_finished(step, fail, outcome):
    from_gateway(step, 2, 100, 100, sequences=2)
    step.run(6)
    assert {(r.prompt_tokens, r.completion_tokens) for r in step.recorder.written.values()} == {(0, 0)}  # for a crash
    fail(step)
    cancel(step, RequestError("passed on"))
    assert (bills(step), step.outcomes) == ([(outcome, 0, 0)] * 3, {"error": 6})


@pytest.mark.parametrize("triton_first", [False, True])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (None, [("cancelled", 1, 5), ("length", 1, 2)]),
        (DeadlineExceeded("late"), [("deadline", 0, 0)] * 2),
        (Unavailable("shutting down"), [("interrupted", 0, 0)] * 2),
    ],
)
def test_the_gateway_says_whether_its_client_left_or_got_an_error(step, error, expected, triton_first):
    from_gateway(step, 2, 100)
    step.run(4)
    step.run(1, status=AckStatus.CLIENT_LEFT if triton_first else None)
    cancel(step, error)
    assert sorted(bills(step)) == expected


def test_a_buffered_answer_is_free_if_its_gateway_dies(step):
    from_gateway(step, 2, 100)
    step.run(4)
    step.run(1, status=AckStatus.CLIENT_LEFT)
    step.wait(3)
    assert bills(step) == [("interrupted", 0, 0)] * 2


def test_a_buffered_answer_is_on_record_before_its_last_chunk_and_paid_for_if_that_ack_is_lost(step):
    from_gateway(step, 1, 3)
    step.run(2)
    step.generate()
    assert [record.completion_tokens for record in step.recorder.written.values()] == [1, 3]
    step.run(2, drop=True)
    step.wait(3)
    assert sorted(bill[1:] for bill in bills(step)) == [(1, 1), (1, 3)]


def test_a_buffered_answer_is_in_the_counters_before_it_leaves(step):
    from_gateway(step, 1, 3)
    step.run(3)
    assert (step.confirmed[-1]["tally_generation_tokens_total"], step.confirmed[-1]["length"]) == (4, 2)


@pytest.mark.parametrize("buffered", [True, False])
def test_the_refusal_of_a_later_prompt_makes_the_earlier_ones_free(step, buffered):
    from_gateway(step, 2, 100, parts=3, buffered=buffered)
    step.run(4)
    cancel(step, InvalidRequest("the third is too long"))
    assert bills(step) == [("error", 0, 0)] * 2


def test_a_record_does_not_wait_for_ever_for_a_prompt_that_never_comes(step):
    from_gateway(step, 2, parts=2)
    step.run(2)
    step.wait(31)
    assert bills(step) == [("length", 1, 2)]
