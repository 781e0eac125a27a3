"""SmolLM2 and GPT-2 on OpenVINO through the real server, against transformers in float32."""

import json
import random
import re
import shlex
from copy import copy
from functools import cache

import numpy as np
import pytest

from tests.greedy import assert_greedy, assert_top
from tests.harness import ROOT, SMOL, serve, tally
from tests.reference import Reference

pytestmark = pytest.mark.cpu

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "早上好，今天", "Once upon a time, in a small village,"]
STORY = "The river ran past an old mill , where three children played until dark . Nobody knew why"


@pytest.fixture(scope="module")
def long_reference(smol_reference):
    """It remembers its distributions, because those of 2,000 tokens take transformers many seconds."""
    remembered, reference = cache(lambda ids: smol_reference.distributions(list(ids))), copy(smol_reference)
    reference.distributions = lambda ids: remembered(tuple(ids))
    return reference


def long_prompt(reference, length, seed):
    return reference.encode(" ".join(random.Random(seed).choices(STORY.split(), k=length)))[:length]


def largest_error(answer, reference, prompt):
    """Over the output, top-k and prompt logprobs. It also checks that each id was the greedy one."""
    rows = reference.distributions(prompt + answer.ids)[:-1]
    assert_greedy(rows[len(prompt) - 1 :], answer.ids)
    scored = answer["prompt_log_probs"] + answer["output_log_probs"]
    rows, ids = rows[-len(scored) :], (prompt + answer.ids)[-len(scored) :]
    top_ids = np.reshape(answer["prompt_top_ids"] + answer["top_ids"], (len(rows), -1))
    tops = np.reshape(answer["prompt_top_log_probs"] + answer["top_log_probs"], top_ids.shape)
    ranked = -np.sort(np.partition(-rows, tops.shape[1], axis=1)[:, : tops.shape[1]], axis=1)
    errors = [rows[range(len(rows)), ids] - scored, np.take_along_axis(rows, top_ids, 1) - tops, ranked - tops]
    return max(np.abs(error).max() for error in errors)


def call(server, prompt, **inputs):
    return server.call(prompt_token_ids=prompt, max_tokens=12, num_top_log_probs=5, **inputs)


def test_a_chat_is_answered_greedily_to_its_end(smol, smol_reference):
    text = smol_reference.tokenizer.apply_chat_template(
        chat := [{"role": "user", "content": "What is the capital of Norway?"}],
        add_generation_prompt=True,
        tokenize=False,
    )
    answer = smol.generate(messages=chat, max_tokens=64, return_log_probs=True)
    prompt = smol_reference.encode(text)
    assert_greedy(smol_reference.distributions(prompt + answer.ids)[len(prompt) - 1 : -1], answer.ids)
    assert (answer.ids[-1], answer.finish_reason) == (2, "stop")


@pytest.mark.slow
def test_2000_tokens_alone_and_then_from_the_cache(smol, long_reference):
    prompt = long_prompt(long_reference, 2000, seed=1)
    cold = call(smol, prompt, return_prompt_log_probs=True).answer()
    warm = call(smol, prompt).answer()
    assert (len(cold["prompt_log_probs"]), cold.last("cached_token_len")) == (1999, 0)
    assert warm.last("cached_token_len") >= 1968
    assert largest_error(cold, long_reference, prompt) < 1e-3
    assert largest_error(warm, long_reference, prompt) < 1e-3
    other_ending = prompt[:300] + long_reference.encode(" And so it ended.")
    scored = call(smol, other_ending, return_prompt_log_probs=True).answer()
    assert scored.last("cached_token_len") == 288
    assert largest_error(scored, long_reference, other_ending) < 1e-3


@pytest.mark.slow
def test_reproducible_logprobs_have_the_same_bits_alone_in_a_batch_and_from_the_cache(smol_reference):
    def logprobs(answer):
        return [answer[name] for name in ("prompt_log_probs", "output_log_probs", "top_log_probs")]

    prompts = [long_prompt(smol_reference, length, seed=length) for length in (3, 33, 200)]
    with serve("--engine", "openvino", "--reproducible") as server:
        alone = [call(server, prompt, return_prompt_log_probs=True).answer() for prompt in prompts]
        calls = [call(server, prompt, return_prompt_log_probs=True) for prompt in prompts]
        together = [each.answer() for each in calls]
    assert together[-1].last("cached_token_len") == 192
    assert list(map(logprobs, together)) == list(map(logprobs, alone))
    assert largest_error(together[-1], smol_reference, prompts[-1]) < 1e-3


@pytest.mark.slow
def test_2000_tokens_in_a_mixed_batch(smol, long_reference):
    long, shared = long_prompt(long_reference, 2000, seed=1), long_prompt(long_reference, 100, seed=3)
    call(smol, shared).answer()
    prompts = [long, *map(long_reference.encode, PROMPTS)]
    noise = smol.call(text_input="Hello", temperature=1.0, ignore_eos=True, max_tokens=40)
    # With a salt of its own, the long prompt is computed again and not found in the cache.
    calls = [call(smol, prompt, return_prompt_log_probs=True, stream=True, cache_salt="mixed") for prompt in prompts]
    hit = call(smol, shared + prompts[1]).answer()
    assert hit.last("cached_token_len") >= 96
    assert largest_error(hit, long_reference, shared + prompts[1]) < 1e-3
    for prompt, each in zip(prompts, calls, strict=True):
        answer = each.answer()
        assert answer.last("cached_token_len") == 0
        assert largest_error(answer, long_reference, prompt) < 1e-3
    assert noise.answer().last("output_token_len") == 40


@pytest.mark.parametrize(
    ("question", "width", "penalty"),
    [
        ("2+2?", 4, 1.0),
        pytest.param("Say hi.", 3, 0.0, marks=pytest.mark.slow),
        pytest.param("Say hi.", 3, 2.0, marks=pytest.mark.slow),
        pytest.param("Name a colour.", 2, -1.0, marks=pytest.mark.slow),
    ],
)
def test_beam_search_equals_generate(smol, smol_reference, question, width, penalty):
    chat = [{"role": "user", "content": question}]
    prompt = smol_reference.encode(
        smol_reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    )
    inputs = {"beam_width": width, "length_penalty": penalty, "num_top_log_probs": 2, "return_prompt_log_probs": True}
    answer = smol.generate(messages=chat, max_tokens=16, **inputs)
    assert answer.ids == smol_reference.generate(prompt, 16, num_beams=width, length_penalty=penalty)
    rows = smol_reference.distributions(prompt + answer.ids)[:-1]
    np.testing.assert_allclose(answer.log_probs, smol_reference.log_probs(prompt, answer.ids), atol=1e-3, rtol=0)
    assert_top(rows, answer["prompt_top_ids"] + answer["top_ids"])


@pytest.mark.slow
def test_gpt2_and_smollm2_answer_at_once_from_one_server(smol_reference, tmp_path):
    references = {"small": smol_reference, "story": Reference("openai-community/gpt2")}
    prompts = {
        "small": long_prompt(smol_reference, 100, seed=5),
        "story": long_prompt(references["story"], 1000, seed=4),
    }
    models = [{"name": "small", "model": SMOL}, {"name": "story", "model": "openai-community/gpt2"}]
    (tmp_path / "tally.yaml").write_text(json.dumps({"engine": "openvino", "models": models}))
    with serve("--config", tmp_path / "tally.yaml", gateway=False) as server:
        calls = {name: call(server, prompts[name], model=name, return_prompt_log_probs=True) for name in references}
        answers = {name: each.answer() for name, each in calls.items()}
    for name, answer in answers.items():
        assert largest_error(answer, references[name], prompts[name]) < 1e-3


def test_the_readmes_request_gives_the_readmes_answer(smol):
    request, shown = re.search(r"(curl .*?)\n```\s*```json\n(.*?)```", (ROOT / "README.md").read_text(), re.S).groups()
    got = json.loads(smol.post("ensemble/generate", json.loads(shlex.split(request.replace("\\\n", ""))[-1]))[1])
    for name, value in json.loads(shown).items():
        assert got[name] == (pytest.approx(value, abs=1e-3) if "log_probs" in name else value)


def test_tally_generate(smol, smol_reference, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("One\r\ntwo\r\n".encode("utf-8-sig"))
    flags = ["--url", smol.grpc, "--raw", "--max-tokens=3", "--logprobs"]
    shown = tally("generate", "--prompt-file", tmp_path / "prompt.txt", *flags, check=True).stdout
    prompt = smol_reference.encode("One\ntwo\n")
    ids = smol_reference.generate(prompt, 3)
    assert shown.startswith(smol_reference.tokenizer.decode(ids))
    assert f"{len(prompt)} prompt tokens" in shown
    assert "3 generated, finish reason: length" in shown
    rows = re.findall(r"^ (\d+) +\S.*? (-\d+\.\d{4}) ", shown, re.M)
    assert [int(token) for token, _ in rows] == ids
    assert [float(value) for _, value in rows] == pytest.approx(smol_reference.log_probs(prompt, ids), abs=1e-3)
    assert SMOL in smol.log
