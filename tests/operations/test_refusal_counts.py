"""Whichever step refuses a request counts it once, and before the client has the error."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import islice

import pytest

from tests.faults import faulty_server
from tests.harness import Refused


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--max-body-bytes=20000", "--max-batch-size=8", "--max-queue-size=8"]
    with faulty_server(tmp_path_factory.mktemp("faults"), *flags) as server:
        yield server


@contextmanager
def counting(server, step, reason, refusals=1):
    """That counter grows, and no other metric changes."""
    before = server.metrics()
    yield
    grown = {name: value - before[name] for name, value in server.metrics().items() if value != before[name]}
    assert grown == {f'tally_refusals_total{{reason="{reason}",step="{step}"}}': refusals}


@pytest.mark.parametrize(
    ("step", "inputs"),
    [
        ("preprocessing", {"text_input": "a" * 30_000}),
        ("preprocessing", {"text_input": "a", "top_k": -1}),
        ("tensorrt_llm", {"text_input": "a", "stream": True, "num_return_sequences": 17}),
        ("tensorrt_llm", {"model": "tensorrt_llm", "input_ids": [1], "input_lengths": 1, "JOB": [1, 2, 3]}),
    ],
    ids=["too large", "bad value", "too many samples", "unreadable job"],
)
def test_a_bad_request(server, step, inputs):
    for _ in range(10):  # a count that is late can be in time once, by chance
        with counting(server, step, "invalid_request"), pytest.raises(Refused):
            server.generate(**inputs)


@pytest.mark.parametrize(
    ("step", "model", "body"),
    [
        ("ensemble_sync", "ensemble_sync", {"text_input": "a", "seed": -1}),
        ("preprocessing", "ensemble_sync", {"text_input": "a", "top_k": -1}),
        ("embeddings", "embeddings", {"input_text": "a"}),
    ],
)
def test_a_bad_request_to_another_entry_model(server, step, model, body):
    with counting(server, step, "invalid_request"):
        assert b"[invalid_request" in server.post(f"{model}/generate", body)[1]


def test_large_requests_beyond_what_preprocessing_holds(server):
    """It holds eight times `max_body_bytes`, of which one account gets eight ninths."""
    body = {"text_input": "slow " * 3800, "tokenize_only": True}
    with counting(server, "preprocessing", "overloaded", 4), ThreadPoolExecutor(11) as pool:
        with server.fault("hang in preprocessing"):
            replies = as_completed([pool.submit(server.post, "ensemble/generate", body) for _ in range(11)], 120)
            assert [b"[overloaded]" in reply.result()[1] for reply in islice(replies, 4)] == [True] * 4
        assert [reply.result()[0] for reply in replies] == [200] * 7
