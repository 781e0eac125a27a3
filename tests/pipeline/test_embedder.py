"""Requests that share a batch of the real embedding model."""

import queue
import threading

import numpy as np
import pytest

from tests.harness import MINILM
from tests.pipeline.test_dispatcher import ListRecorder
from triton_tally.embed.embedder import Embedder
from triton_tally.protocol.billing import Billing
from triton_tally.protocol.errors import PromptTooLong
from triton_tally.settings import Settings

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


def test_a_bad_text_fails_only_its_own_request(tmp_path):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(MINILM)
    reference.tokenizer.add_tokens(["<unlearnt>"])  # the model has no row for it, and raises
    reference[0].processing_kwargs = {"text": {"max_length": 100}}  # the other way for a model to give its context
    reference.save(str(tmp_path), create_model_card=False)
    recorder, answers, all_queued = ListRecorder(), queue.SimpleQueue(), threading.Event()
    embedder = Embedder(Settings(embedding_model=str(tmp_path)), "small", recorder, lambda _: None)
    embedder.submit({"input_text": ["a"], "tokenize_only": True}, Billing(), lambda _: all_queued.wait())
    texts = {"first": "A cat sits.", "bad": "an <unlearnt> word", "long": "word " * 99, "last": "word " * 98}
    for name, text in texts.items():
        embedder.submit({"input_text": [text]}, Billing(name), lambda result, name=name: answers.put((name, result)))
    all_queued.set()
    results = dict(answers.get(timeout=120) for _ in texts)

    assert (type(results["bad"]), type(results["long"])) == (IndexError, PromptTooLong)
    for name in ("first", "last"):
        np.testing.assert_allclose(results[name][0], reference.encode([texts[name]]), atol=1e-5)
    assert {record.account: record.prompt_tokens for record in recorder.ended} == {"first": 6, "bad": 0, "last": 100}
