"""Ids, counts and logprobs on every variant, against transformers."""

import pytest

from tests.trtllm.support import CONTEXT, PROMPT, TRT, wait_until
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling

WAYS = {
    "greedy": Sampling(),
    "hot": Sampling(temperature=3.0),
    "seeded": Sampling(temperature=3.0, top_k=50, top_p=0.9, seed=1),
    "biased": Sampling(logit_bias={5: 30.0, 6: 30.0}, frequency_penalty=2.0, repetition_penalty=1.3),
    "guided": Sampling(guide=Guide("regex", "[0-9]+")),
}


def test_greedy_ids_are_those_of_transformers(running, reference):
    assert running.run(EngineRequest(PROMPT, 12)).ids == reference.greedy(PROMPT, 12)


@pytest.mark.parametrize("top", [0, 2])
@pytest.mark.parametrize("way", WAYS)
def test_logprobs_are_the_models_own(running, reference, way, top):
    result = running.run(EngineRequest(PROMPT, 10, sampling=WAYS[way], log_probs=True, top_log_probs=top))
    assert len(result.ids) == 10
    reference.check(PROMPT, result.ids, result.scores, top)
    if top and way != "greedy":
        assert set(result.ids) - set(result.scores.top_ids), "a token outside the top was to be scored"


@pytest.mark.parametrize("top", [64, 150])
def test_the_many_alternatives_of_a_beam_search(running, reference, top):
    result = running.run(EngineRequest(PROMPT, 1, log_probs=True, top_log_probs=top))
    reference.check(PROMPT, result.ids, result.scores, top)


@pytest.mark.parametrize(("length", "place", "log_probs"), [(1, 0, True), (4, 0, False), (4, 1, True)])
def test_any_end_id_is_counted_once(running, reference, length, place, log_probs):
    expected = reference.greedy(PROMPT, length)
    end_ids = [259]
    end_ids.insert(place, expected[-1])
    with running.slowed():
        result = running.run(EngineRequest(PROMPT, 200, tuple(end_ids), log_probs=log_probs))
        sequences = list(running.executor.sequences)
        running.executor.step_seconds = 0.003
        wait_until(lambda: not running.executor.sequences)
    assert result.ids == expected
    if log_probs:
        reference.check(PROMPT, result.ids, result.scores, 0)
    assert all(len(sequence.tokens) < 100 for sequence in sequences), "the library was to stop too"


def test_without_end_ids_the_models_own_is_an_ordinary_token(running):
    assert running.run(EngineRequest(PROMPT, 3, sampling=Sampling(logit_bias={0: 100.0}))).ids == [0, 0, 0]


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("top", [0, 3])
def test_prompt_logprobs_are_aligned_even_when_the_prompt_is_cached(running, reference, max_tokens, top):
    prompt = list(range(10, 90))
    running.run(EngineRequest(prompt, 1))
    result = running.run(EngineRequest(prompt, max_tokens, prompt_log_probs=True, top_log_probs=top))
    reference.check(prompt[:1], prompt[1:], result.prompt_scores, top)
    assert (result.ids, result.cached_tokens) == (reference.greedy(prompt, max_tokens), 0)


@pytest.mark.parametrize("length", [1, 2, CONTEXT])
def test_the_shortest_and_longest_prompts_are_scored(running, reference, length):
    prompt = list(range(length))
    result = running.run(EngineRequest(prompt, 0, prompt_log_probs=True))
    reference.check(prompt[:1], prompt[1:], result.prompt_scores, 0)


def test_a_generation_can_fill_the_context(running):
    assert len(running.run(EngineRequest([7] * (CONTEXT - 2), 2)).ids) == 2


def test_a_compiled_engine_reports_its_cached_blocks_as_tokens(start):
    running, request = start(TRT, backend="tensorrt"), EngineRequest(list(range(100, 170)), 2, log_probs=True)
    assert [running.run(request).cached_tokens for _ in range(2)] == [0, 64]


def test_cached_tokens_are_the_librarys(running, variant):
    request = EngineRequest(list(range(100, 170)), 2)
    assert [running.run(request).cached_tokens for _ in range(2)] == [0, 0 if variant == TRT else 64]
