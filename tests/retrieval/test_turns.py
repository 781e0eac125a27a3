"""Accounts take turns at the model, and a request stops when nobody waits for it."""

import queue
import threading

import pytest

from tests.pipeline.manual_step import ListRecorder
from tests.retrieval.support import words
from triton_tally.embed.batcher import Batcher
from triton_tally.embed.embedder import Embedder
from triton_tally.protocol.billing import Billing
from triton_tally.protocol.errors import Cancelled, DeadlineExceeded
from triton_tally.settings import Settings

pytestmark = pytest.mark.cpu

TEXT_TOKENS, BATCH = 12, 32


class Stepped:
    """A batcher whose model runs a batch only when the test lets it."""

    def __init__(self, folder, **settings):
        settings = Settings(embedding_model=folder, **settings)
        model, self.recorder, self.counted = Embedder(settings), ListRecorder(), []
        self.waiting, self.allowed, self.answers = queue.SimpleQueue(), threading.Semaphore(0), queue.SimpleQueue()
        run = model.run
        model.run = lambda works: (self.waiting.put(None), self.allowed.acquire(timeout=60), run(works))
        self.batcher = Batcher(model, settings, "small", self.recorder, lambda _: None, self.counted.append)

    def submit(self, name, texts, timeout=0):
        values = {"input_text": [words(TEXT_TOKENS - 2)] * texts}
        self.batcher.submit(values, Billing(name[0], name), lambda result: self.answers.put((name, result)), timeout)

    def bills(self):
        return {record.request_id: (record.outcome, record.prompt_tokens) for record in self.recorder.ended}


def test_one_word_passes_another_accounts_queue_and_leavers_pay_for_what_was_read(plain_embedder):
    model, names = Stepped(plain_embedder), [f"a{number}" for number in range(12)]
    for name in names:
        model.submit(name, 3 * BATCH)
    model.waiting.get(timeout=60)
    model.submit("b", 1)
    model.allowed.release(3)  # the batch that runs, and at most one more before its own
    assert model.answers.get(timeout=60)[0] == "b"
    for name in names:
        model.batcher.cancel(name, Cancelled("gone"))
    assert {type(model.answers.get(timeout=60)[1]) for _ in names} == {Cancelled}
    model.allowed.release(100)
    bills = model.bills()
    assert bills.pop("b") == ("stop", TEXT_TOKENS)
    assert [outcome for outcome, _ in bills.values()] == ["cancelled"] * 12
    assert 0 < (paid := sum(tokens for _, tokens in bills.values())) <= 3 * BATCH * TEXT_TOKENS
    assert sum(model.counted) == paid + TEXT_TOKENS


@pytest.mark.parametrize(("deadline", "timeout", "field"), [(1, 0, None), (1, 30, None), (0, 1, "timeout")])
def test_a_request_past_its_deadline_ends_and_costs_nothing(plain_embedder, deadline, timeout, field):
    model = Stepped(plain_embedder, deadline_seconds=deadline)
    model.submit("a", 2 * BATCH, timeout)
    model.allowed.release()
    _, error = model.answers.get(timeout=60)
    assert (type(error), error.field) == (DeadlineExceeded, field)
    model.allowed.release()
    assert model.bills() == {"a": ("deadline", 0)}
