"""The stand-in has the library's traps, so that passing on it means something."""

from importlib import import_module

import pytest

from tests.trtllm.support import PROMPT, TORCH, TORCH_NEW, TRT


@pytest.fixture(scope="module")
def llm(variant, byte_model):
    if variant == TRT:
        limits = {"gather_context_logits": True, "max_beam_width": 2}
        arguments = {"dtype": "float32", "gather_generation_logits": True, "build_config": limits}
        llm = import_module("tensorrt_llm._tensorrt_engine").LLM(byte_model, **arguments)
    else:
        llm = import_module("tensorrt_llm").LLM(byte_model)
    yield llm
    llm.shutdown()


def call(llm, prompt=PROMPT, streaming=False, **params):
    params = import_module("tensorrt_llm").SamplingParams(**{"end_id": 259, "max_tokens": 4} | params)
    return llm.generate_async(prompt, params, streaming=streaming)


def completion(llm, **params):
    return call(llm, **params).result().outputs[0]


def test_every_step_yields_the_same_object(llm):
    steps = [step.outputs[0].token_ids for step in call(llm, streaming=True)]
    assert [len(ids) for ids in steps] == [4] * 4


def test_other_sequences_keep_their_last_diff(llm):
    steps = call(llm, streaming=True, n=2, temperature=1.0, ignore_eos=True)
    assert sum(len(output.token_ids_diff) for step in steps for output in step.outputs) > 2 * 4


def test_a_stop_id_is_cut_from_the_ids_but_not_from_the_logprobs(llm, reference):
    output = completion(llm, stop_token_ids=reference.greedy(PROMPT, 2)[1:], logprobs=1)
    assert (len(output.token_ids), len(output.logprobs), output.finish_reason) == (1, 2, "stop")


def test_only_tensorrt_drops_the_end_id(llm, variant, reference):
    expected = reference.greedy(PROMPT, 2)
    assert completion(llm, end_id=expected[1]).token_ids == expected[: 1 if variant == TRT else 2]


def test_beams_are_rewritten_where_the_width_is_allowed(llm, variant):
    beams = {"use_beam_search": True, "n": 2, "max_tokens": 6, "streaming": True}
    if variant != TRT:
        with pytest.raises(RuntimeError, match="must equal max_beam_width"):
            call(llm, **beams)
        return
    seen = [list(step.outputs[1].token_ids) for step in call(llm, **beams)]
    assert any(ids != seen[-1][: len(ids)] for ids in seen)


def test_tokens_follow_an_abort(llm):
    output = call(llm, streaming=True, max_tokens=240, ignore_eos=True)
    llm._executor.step_seconds = 0.03
    before = next(iter(output)).outputs[0].length
    output.abort()
    final = output.result().outputs[0]
    llm._executor.step_seconds = 0
    assert final.finish_reason == "cancelled" and before < final.length < 240


def test_the_logprobs_table(llm, variant):
    assert len(completion(llm, logprobs=0).logprobs) == (4 if variant == TORCH_NEW else 0)
    hot = completion(llm, logprobs=1, prompt_logprobs=1, temperature=100.0, max_tokens=8, ignore_eos=True)
    assert all(token in entry for token, entry in zip(hot.token_ids, hot.logprobs, strict=True)) == (variant != TORCH)
    following = zip([*PROMPT[1:], hot.token_ids[0]], hot.prompt_logprobs, strict=True)
    assert all(token in entry for token, entry in following) == (variant == TORCH_NEW)


def test_a_cached_prefix_has_no_context_logits(llm, variant):
    prompt = list(range(1, 41))
    rows = [len(call(llm, prompt, return_context_logits=True).result().context_logits) for _ in range(2)]
    assert rows == [40, 40 if variant == TRT else 8]


def test_names_that_a_version_lacks_are_errors(llm, variant, byte_model):
    package = import_module("tensorrt_llm")
    with pytest.raises(TypeError):
        package.SamplingParams(**{"lookahead_config" if variant == TORCH_NEW else "logprobs_mode": None})
    with pytest.raises(ValueError, match="invalid argument: build_config"):
        package.LLM(byte_model, build_config=None)
    with pytest.raises(AttributeError):
        package.SamplingParams().logit_bias = {}
    with pytest.raises(RuntimeError, match="no adapters"):
        llm.generate_async(PROMPT, package.SamplingParams(end_id=0), True)
