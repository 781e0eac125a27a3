"""Ids, counts and logprobs on every variant, against transformers."""

import pytest

from tests.trtllm.support import CONTEXT, PROMPT, TORCH, TRT, wait_until
from triton_tally.engines.trtllm import request as request_module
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


@pytest.mark.parametrize("top", [0, 20])
def test_prompt_tokens_have_their_rank_in_the_whole_vocabulary(running, reference, top):
    prompt = PROMPT + reference.greedy(PROMPT, 3)
    scores = running.run(
        EngineRequest(prompt, 0, prompt_log_probs=True, top_log_probs=top, prompt_ranks=True)
    ).prompt_scores
    reference.check(prompt[:1], prompt[1:], scores, top)
    assert scores.ranks[-3:] == [1, 1, 1] and max(scores.ranks) > 20


def test_chosen_ids_are_scored_whatever_their_rank_and_whoever_shares_the_batch(running, reference):
    requests = [
        EngineRequest(PROMPT, 6, log_probs=True, log_prob_token_ids=(259, 0, 17, 0)),
        EngineRequest([3], 6, sampling=WAYS["biased"], log_probs=True, top_log_probs=3, log_prob_token_ids=(5,)),
        EngineRequest(
            [4], 6, sampling=Sampling(allowed_ids=(9,)), log_probs=True, log_prob_token_ids=tuple(range(128))
        ),
        EngineRequest([5], 6, sampling=WAYS["seeded"], log_probs=True, top_log_probs=1),
    ]
    for request, result in zip(requests, running.together(*requests), strict=True):
        reference.check(request.prompt, result.ids, result.scores, request.top_log_probs, request.log_prob_token_ids)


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


@pytest.mark.parametrize("variant", [TRT, TORCH])
def test_only_requests_with_the_same_salt_share_prefixes(start, monkeypatch, variant):
    monkeypatch.setattr(request_module, "_CALL_TOKENS", 4)  # so that later calls cache the generated tokens too
    running = start(variant, backend="tensorrt" if variant == TRT else "pytorch")
    salts, prompt = ["a", "é" * 300, "", "b"], list(range(100, 130))
    text = prompt + running.run(EngineRequest(prompt, 40, cache_salt="a")).ids
    found = [running.run(EngineRequest(text, 1, cache_salt=salt)).cached_tokens for salt in salts * 2]
    assert found == [64, 0, 0, 0, 64, 64, 64, 64]


@pytest.mark.parametrize("variant", [TRT, TORCH])
def test_a_library_that_ignores_salts_runs_without_its_prefix_cache(start, caplog, variant):
    running = start(variant, variables={"STANDIN_FAULT": "salt"}, backend="tensorrt" if variant == TRT else "pytorch")
    assert "Cache salts do not work" in caplog.text and not running.llm._setup.reuse
    assert [running.run(EngineRequest([7] * 70, 1, cache_salt=salt)).cached_tokens for salt in "ab"] == [0, 0]
