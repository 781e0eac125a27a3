"""The sampler against transformers' logits processors, and scoring against plain NumPy."""

import numpy as np
import pytest

from tests.harness import refused
from triton_tally.protocol.engine import LOG_PROB_FLOOR, EngineRequest, Sampling, Scores
from triton_tally.sampling.logprobs import add_scores, best_ids
from triton_tally.sampling.numpy_sampler import Sampler

SIZE = 3000
LOGITS = np.random.default_rng(0).normal(0, 3, SIZE).astype(np.float32)
BEST = np.argsort(-LOGITS).tolist()
LARGEST = float(np.finfo(np.float32).max)


def generate(count, logits=LOGITS, prompt=(0,), min_tokens=0, end_ids=(), **options):
    request = EngineRequest(list(prompt), count, end_ids, min_tokens, Sampling(**options))
    sampler, ids = Sampler(request, len(logits)), list(prompt)
    for _ in range(count):
        ids.append(sampler.pick(logits, ids))
    return ids[len(prompt) :]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1, 0), (7, 1, 0), (0, 0.8, 0), (0, 1, 0.05), (40, 0.9, 0.1), (2000, 1, 0)]
)
def test_distribution_equals_transformers(top_k, top_p, min_p):
    torch = pytest.importorskip("torch")
    import transformers as hf

    prompt = [BEST[-1], BEST[0], BEST[1]]
    bias, words = {BEST[50]: 4.0, BEST[0]: -1.0}, ((BEST[2],), (BEST[1], BEST[3]), (BEST[0], BEST[4]))
    processors = [
        hf.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()}),
        hf.RepetitionPenaltyLogitsProcessor(1.3),
        hf.NoBadWordsLogitsProcessor([list(word) for word in words]),
        hf.MinNewTokensLengthLogitsProcessor(len(prompt), 1, BEST[5]),
        hf.TemperatureLogitsWarper(1.5),
        hf.TopKLogitsWarper(top_k or SIZE),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    scores = hf.LogitsProcessorList(processors)(torch.tensor([prompt]), torch.tensor(LOGITS[None]).double())
    options = Sampling(1.5, top_k, top_p, min_p, repetition_penalty=1.3, logit_bias=bias, bad_words=words)
    sampler = Sampler(EngineRequest(prompt, 1, (BEST[5],), 1, options), SIZE)
    weights = sampler.weights(sampler.adjust(LOGITS, prompt))
    np.testing.assert_allclose(weights / weights.sum(), scores[0].softmax(-1), rtol=1e-5)


def test_tokens_are_drawn_as_often_as_their_chance():
    chances = np.array([0.5, 0.3, 0.15, 0.05], np.float32)
    ids = generate(5000, np.log(chances), temperature=1, seed=0)
    np.testing.assert_allclose(np.bincount(ids) / len(ids), chances, atol=0.02)


def test_penalties_count_the_right_tokens():
    logits = np.array([3, 2.5, 0.2], np.float32)
    assert generate(4, logits, presence_penalty=1) == [0, 1, 0, 0]
    assert generate(7, logits, frequency_penalty=1) == [0, 1, 0, 1, 0, 1, 2]
    assert generate(3, logits, repetition_penalty=2) == [1, 0, 0]


def test_only_allowed_ids_are_picked():
    allowed = (BEST[900], BEST[30], BEST[31])
    assert generate(2, allowed_ids=allowed) == [BEST[30]] * 2
    assert set(generate(60, allowed_ids=allowed, temperature=50, top_k=2, seed=0)) == {BEST[30], BEST[31]}
    with refused("invalid_request", "allowed_token_ids", showing="leaves no token"):
        generate(1, allowed_ids=(5,), end_ids=(5,), min_tokens=1)


def test_min_tokens_delays_the_end_id():
    assert generate(3, min_tokens=2, end_ids=(BEST[0],)) == [BEST[1], BEST[1], BEST[0]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1e-45}, BEST[0]),
        ({"temperature": 1, "top_p": 1e-45}, BEST[0]),
        ({"temperature": 1, "min_p": 1}, BEST[0]),
        ({"temperature": LARGEST, "top_k": 1}, BEST[0]),
        ({"temperature": 1e-30, "top_k": 2**31 - 1}, BEST[0]),
        ({"temperature": 1e-45, "logit_bias": {0: LARGEST, 1: -LARGEST}, "repetition_penalty": 1e-45}, 0),
        ({"temperature": 1, "logit_bias": {9: 100}, "frequency_penalty": -LARGEST}, 9),
    ],
)
def test_extreme_options(options, expected):
    assert generate(3, **options) == [expected] * 3


@pytest.mark.parametrize("size", [5, 1024, SIZE])
@pytest.mark.parametrize("count", [1, 20, 1500])
def test_best_ids_equal_a_stable_sort(size, count):
    row = LOGITS[:size].round()  # many ties
    row[-1] = 100
    assert best_ids(row, count).tolist() == np.argsort(-row, kind="stable")[:count].tolist()


def test_scores_have_a_floor():
    scores = Scores()
    add_scores(scores, np.array([[500, 500, -1e30, -np.inf]], np.float32), [3], 3)
    assert (scores.log_probs, scores.top_ids) == ([LOG_PROB_FLOOR], [0, 1, 2])
    assert scores.top_log_probs == pytest.approx([np.log(0.5), np.log(0.5), LOG_PROB_FLOOR])
