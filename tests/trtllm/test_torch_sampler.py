"""The torch sampler against the NumPy one, which tests/openvino/test_sampler.py holds to transformers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_tally.protocol.engine import LOG_PROB_FLOOR, EngineRequest, Sampling
from triton_tally.sampling import torch_sampler
from triton_tally.sampling.numpy_sampler import Sampler
from triton_tally.sampling.torch_sampler import NO_TOKEN, Row, sample

SIZE = 1024
LARGEST = float(np.finfo(np.float32).max)

# Few ids, so that options meet on the same tokens. The numbers are exact in float32, so ties are the same in float64.
ids = st.sampled_from([0, 1, 2, 3, 127, 128, 700, SIZE - 1])
quarters = st.integers(-8, 8).map(lambda n: n / 4)
options = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.25, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 3, 200, 5000]),
    top_p=st.sampled_from([1.0, 0.01, 0.47, 0.93]),
    min_p=st.sampled_from([0.0, 0.3, 1.0]),
    seed=st.integers(0, 2**64 - 1),
    repetition_penalty=st.sampled_from([1.0, 0.5, 2.0]),
    presence_penalty=quarters,
    frequency_penalty=quarters,
    logit_bias=st.dictionaries(ids, quarters, max_size=3),
    bad_words=st.lists(st.lists(ids, min_size=1, max_size=3).map(tuple), max_size=3).map(tuple),
    allowed_ids=st.sampled_from([(), (), (2, 5, 128), (1, 9, 700, SIZE - 1)]),
)
requests = st.builds(
    EngineRequest,
    prompt=st.lists(ids, min_size=1, max_size=4),
    max_tokens=st.just(9),
    end_ids=st.tuples(ids),
    min_tokens=st.integers(0, 4),
    sampling=options,
    log_probs=st.booleans(),
    top_log_probs=st.sampled_from([0, 2, 20]),
    log_prob_token_ids=st.lists(ids, max_size=3).map(tuple),
)
cases = st.tuples(requests, st.lists(ids, max_size=5), st.booleans())


def rows_at(positions, **sampling):
    rows = [Row(EngineRequest([0], 1, sampling=Sampling(**sampling))) for _ in positions]
    for row, position in zip(rows, positions, strict=True):
        row.rules.follow([0] * position)
    return rows


def picks(logits, rows):
    return sample(torch.tensor(logits).repeat(len(rows), 1), rows)[0].flatten().tolist()


def kept(scores, rows):
    options = torch.tensor([row.options for row in rows], dtype=torch.float32)
    return torch_sampler.weigh(scores, scores.amax(1, keepdim=True), rows, options).numpy()


@settings(max_examples=150)
@given(st.lists(cases, min_size=1, max_size=4), st.integers(0, 99), st.sampled_from([0.25, 4.0]))
def test_a_batch_follows_the_numpy_samplers_rules(batch, seed, step):
    random = np.random.default_rng(seed)
    logits = (random.normal(0, 2, (len(batch), SIZE)) / step).round().astype(np.float32) * step  # full of ties
    logits[:, :4] += 4
    masks = [random.random(SIZE) < 0.5 if guided else None for _, _, guided in batch]
    rows = [Row(request) for request, _, _ in batch]
    for row, (_, generated, _), mask in zip(rows, batch, masks, strict=True):
        row.rules.follow(generated)
        row.allowed = None if mask is None else np.packbits(mask, bitorder="little")
    scores = torch.tensor(logits)
    torch_sampler.adjust(scores, rows)
    weights = kept(scores, rows)
    picked, lines = sample(torch.tensor(logits), rows)
    for index, (request, generated, _) in enumerate(batch):
        sampler, pick = Sampler(request, SIZE), int(picked[index])
        expected = sampler.adjust(logits[index], request.prompt + generated, masks[index])
        assert scores[index].tolist() == expected.tolist()
        if expected.max() == -math.inf:
            assert lines[index, 0] == NO_TOKEN
            continue
        if request.sampling.temperature:
            np.testing.assert_allclose(weights[index], sampler.weights(expected), rtol=1e-4, atol=1e-30)
            assert weights[index, pick] > 0
        else:
            assert pick == expected.argmax()
        assert sample(torch.tensor(logits[index, None]), [rows[index]])[0] == pick, "the batch was not to matter"
        if request.log_probs:
            named, scored = lines[index].view(2, -1)[:, : 1 + request.top_log_probs]
            truth = torch.tensor(logits[index]).double().log_softmax(0)
            assert named[0] == pick and len(set(named[1:].tolist())) == request.top_log_probs
            np.testing.assert_allclose(scored, truth[named.long()], atol=1e-5)
            np.testing.assert_allclose(scored[1:], truth.topk(request.top_log_probs).values, atol=1e-5)
            selected = list(request.log_prob_token_ids)
            np.testing.assert_allclose(lines[index, lines.shape[1] - len(selected) :], truth[selected], atol=1e-5)


def test_top_p_keeps_tied_tokens_together():
    scores = torch.full((1, 128), -math.inf)
    scores[0, :4] = 1
    assert np.count_nonzero(kept(scores, rows_at([0], temperature=1.0, top_p=0.5))) == 4


@pytest.mark.parametrize("vary", ["position", "seed"])
def test_tokens_are_drawn_as_often_as_their_chance(vary):
    chances = {0: 0.4, 5: 0.05, 127: 0.15, 128: 0.25, 133: 0.1, 299: 0.05}  # in three groups, one of them padded
    logits = [math.log(chances[token]) if token in chances else -math.inf for token in range(300)]
    if vary == "position":
        rows = rows_at(range(4000), temperature=1.0, seed=0)
    else:
        rows = [rows_at([0], temperature=1.0, seed=seed)[0] for seed in range(4000)]
    drawn = picks(logits, rows)
    assert set(drawn) == set(chances)
    assert [drawn.count(token) / 4000 for token in chances] == pytest.approx(list(chances.values()), abs=0.025)
    repeats = np.mean(np.equal(drawn[1:], drawn[:-1]))
    assert repeats == pytest.approx(sum(chance**2 for chance in chances.values()), abs=0.025)


def test_the_last_bits_of_the_logits_change_no_pick():
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, 32000).astype(np.float32)
    rows = rows_at(range(100), temperature=1.0, seed=1)
    assert picks(logits, rows) == picks(logits + random.normal(0, 1e-5, 32000).astype(np.float32), rows)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"temperature": 1e-45}, 2),
        ({"temperature": 1, "top_p": 1e-45}, 2),
        ({"temperature": 1, "min_p": 1}, 2),
        ({"temperature": LARGEST, "top_k": 1}, 2),
        ({"temperature": 1e-30, "top_k": 2**31 - 1}, 2),
        ({"temperature": 1e-45, "logit_bias": {0: LARGEST, 1: -LARGEST}, "repetition_penalty": 1e-45}, 0),
        ({"temperature": 1, "logit_bias": {0: 100}, "frequency_penalty": -LARGEST}, 0),
        ({"temperature": 1, "logit_bias": {3: 2 * LARGEST}, "presence_penalty": LARGEST}, 3),
    ],
)
def test_extreme_options_do_not_overflow_float32(sampling, expected):
    assert picks([1.0, -2.0, 3.0, 2.5], rows_at(range(3), **sampling)) == [expected] * 3


@pytest.mark.parametrize("log_probs", [False, True])
def test_a_dead_end_and_broken_logits_spoil_only_their_own_rows(log_probs):
    logits = torch.tensor([[0, 1, 2], [0, math.nan, 2], [0, math.inf, 2], [-3e4, 9e4, 2]], dtype=torch.bfloat16)
    words = [((0,), (1,), (2,)), (), (), ((1,), (2,))]
    rows = [Row(EngineRequest([0], 1, sampling=Sampling(1.0, bad_words=w), log_probs=log_probs)) for w in words]
    picked, lines = sample(logits, rows)
    assert all(0 <= pick < 3 for pick in picked.flatten().tolist())
    assert lines[0, 0] == NO_TOKEN and lines[1:3, 1].isnan().all()
    assert lines[3].tolist() == [0, LOG_PROB_FLOOR if log_probs else 0]
