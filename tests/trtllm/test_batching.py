"""A request's text and logprobs do not depend on its neighbours, on pauses, or on how many calls it takes."""

import builtins
import os

import pytest
from msgspec.structs import replace

from tests.trtllm.support import NO_HOOK, PROMPT, TORCH, TORCH_NEW, TRT, wait_until
from triton_tally.engines.trtllm import request as request_module
from triton_tally.engines.trtllm.scores import LogitsBudget
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling
from triton_tally.sampling import torch_sampler

GUIDED = Sampling(temperature=1.0, seed=5, presence_penalty=1.0, guide=Guide("regex", "([a-z][0-9])+"))
MIXED = [
    EngineRequest([5, 6, 7], 30),
    EngineRequest([8] * 9, 30, sampling=GUIDED, log_probs=True),
    EngineRequest([9, 1], 30, log_probs=True, top_log_probs=3),
    EngineRequest([10] * 4, 30, sampling=Sampling(2.0, top_p=0.9, seed=1), log_probs=True, top_log_probs=5),
    EngineRequest([11, 3], 30, sampling=Sampling(frequency_penalty=2.0, repetition_penalty=1.2)),
    EngineRequest([12] * 5, 30, (7,), 28, Sampling(logit_bias={7: 50.0}), log_probs=True),
]


def check(reference, requests, results, alone):
    assert [result.ids for result in results] == alone
    for request, result in zip(requests, results, strict=True):
        if request.log_probs:
            reference.check(request.prompt, result.ids, result.scores, request.top_log_probs)


def test_a_mixed_batch_takes_one_call_of_the_sampler_a_step_and_opens_no_file(running, reference, monkeypatch):
    alone, sizes, opened = [running.run(request).ids for request in MIXED], [], []
    sample = torch_sampler.sample
    with monkeypatch.context() as patch:
        patch.setattr(torch_sampler, "sample", lambda logits, rows: sizes.append(len(rows)) or sample(logits, rows))
        for module in (os, builtins):
            patch.setattr(module, "open", lambda *a, call=module.open, **k: opened.append(a) or call(*a, **k))
        results = running.together(*MIXED)
    check(reference, MIXED, results, alone)
    assert max(sizes) >= 3 and len(sizes) < 2 * 30 and not opened


@pytest.mark.parametrize(("variant", "variables"), [(TRT, {}), (TORCH, {}), (TORCH_NEW, {}), (TORCH, NO_HOOK)])
def test_requests_survive_being_paused_and_recomputed(start, reference, variant, variables):
    text = "scheduler_config: {capacity_scheduler_policy: MAX_UTILIZATION}\nkv_cache_config: {max_tokens: 90}"
    running = start(variant, text, variables)
    alone = [running.run(request).ids for request in MIXED]
    assert not running.executor.pauses
    check(reference, MIXED, running.together(*MIXED), alone)
    assert running.executor.pauses >= 3


def test_a_long_generation_is_the_same_in_several_calls(running, reference, monkeypatch):
    alone = [running.run(request).ids for request in MIXED]
    monkeypatch.setattr(request_module, "_CALL_TOKENS", 4)
    check(reference, MIXED, running.together(*MIXED), alone)


@pytest.mark.parametrize("variant", [TRT, TORCH])
def test_requests_that_may_fill_the_context_do_not_reserve_it(start, monkeypatch, variant):
    monkeypatch.setattr(request_module, "_CALL_TOKENS", 16)
    running = start(variant, "kv_cache_config: {max_tokens: 256}")
    with running.slowed():
        keys = [running.submit(EngineRequest([token] * 4, 252)) for token in range(1, 9)]
        wait_until(lambda: all(running.updates[key].qsize() for key in keys))
    assert running.executor.largest_batch == 8
    for key in keys[1:]:
        running.engine.abort(key)
    assert len(running.collect(keys[0]).ids) == 252


def test_without_chunks_no_call_has_a_prompt_that_the_library_refuses(start, monkeypatch):
    monkeypatch.setattr(request_module, "_CALL_TOKENS", 4)
    running = start(TORCH, "max_num_tokens: 16\nenable_chunked_prefill: false")
    assert len(running.run(EngineRequest(PROMPT, 40)).ids) == 40


def test_scoring_a_prompt_shifts_nobodys_logits(running, reference):
    prompt = list(range(20, 40))
    scoring = EngineRequest(prompt, 0, prompt_log_probs=True)
    alone = [running.run(request).ids for request in MIXED]
    *results, first, last = running.together(*MIXED, scoring, scoring)
    check(reference, MIXED, results, alone)
    stream = replace(MIXED[1], max_tokens=200)
    with running.slowed():
        key = running.submit(stream)
        wait_until(running.updates[key].qsize)
        beside = running.run(scoring)
        assert running.updates[key].qsize() < 200, "scoring was not to wait for the stream's end"
    assert running.collect(key).ids[:30] == alone[1]
    for scored in (first, last, beside):
        reference.check(prompt[:1], prompt[1:], scored.prompt_scores, 0)


def test_a_compiled_engines_prompts_share_one_budget_of_logits(start, reference, monkeypatch):
    running = start(TRT)
    monkeypatch.setattr(running.runtime, "logits_budget", LogitsBudget(50))
    monkeypatch.setattr(running.executor, "largest_batch", 0)
    prompts = [list(range(first, first + 20)) for first in range(1, 7)]
    results = running.together(*(EngineRequest(prompt, 0, prompt_log_probs=True) for prompt in prompts))
    assert running.executor.largest_batch <= 3  # two of them, and the request with which `together` holds the step
    for prompt, result in zip(prompts, results, strict=True):
        reference.check(prompt[:1], prompt[1:], result.prompt_scores, 0)
