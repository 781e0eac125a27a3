"""Values that a tiny float32 model never produces, and half precision does."""

import math
from types import SimpleNamespace

import pytest
import torch

from triton_tally.engines.trtllm.scores import from_entries, from_logits
from triton_tally.protocol.engine import LOG_PROB_FLOOR, Scores
from triton_tally.protocol.errors import RequestError


def entry(values):
    return {token: SimpleNamespace(logprob=value) for token, value in values.items()}


def test_only_a_greedy_pick_may_be_missing_from_a_tie():
    assert from_entries([entry({4: -0.7})], [5], 1, greedy=True) == Scores([-0.7], [4], [-0.7])
    with pytest.raises(RequestError, match="left logprobs out for token 5"):
        from_entries([entry({4: -0.7})], [5], 1, greedy=False)


def test_alternatives_are_sorted_trimmed_and_finite():
    scores = from_entries([entry({1: -math.inf, 2: -3e4, 3: -0.1})], [1], 2, greedy=False)
    assert scores == Scores([LOG_PROB_FLOOR], [3, 2], [-0.1, LOG_PROB_FLOOR])


def test_tied_ids_share_a_rank():
    tied = {token: SimpleNamespace(logprob=-0.7, rank=rank) for rank, token in enumerate((4, 5), 1)}
    assert from_entries([tied], [5], 0, greedy=False, ranks=True).ranks == [1]
    assert from_logits(torch.tensor([[1.0, 1.0, 2.0]]), [1], 0, 3, ranks=True).ranks == [2]


def test_the_padding_of_the_vocabulary_takes_no_probability():
    scores = from_logits(torch.tensor([[1.0, 1.0, 50.0]], dtype=torch.bfloat16), [1], 0, vocab_size=2)
    assert scores.log_probs == pytest.approx([math.log(0.5)])


@pytest.mark.parametrize(
    ("logits", "message"),
    [(None, "0 of 2"), (torch.zeros(1, 3), "1 of 2"), (torch.full((2, 3), math.nan), "not numbers")],
)
def test_missing_or_broken_logits_are_an_error(logits, message):
    with pytest.raises(RequestError, match=message):
        from_logits(logits, [1, 2], 0, 3)
