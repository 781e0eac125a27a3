"""The same contract through the real server on every real engine, against transformers.

`trtllm` runs over the stand-in in testbed/standin, not over TensorRT-LLM.
"""

import json
import re

import numpy as np
import pytest

from testbed import standin
from tests.harness import Refused, build, serve
from triton_tally.cli import main

PROMPT = "The lighthouse keeper climbed the stairs"
TOLERANCE = {"atol": 1e-3, "rtol": 0}


@pytest.fixture(scope="module", params=[pytest.param("openvino", marks=pytest.mark.cpu), *standin.VARIANTS])
def server(request, tiny_model, tmp_path_factory):
    engine, env = ("openvino", {}) if request.param == "openvino" else ("trtllm", standin.environment(request.param))
    directory = build(tiny_model, engine, tmp_path_factory.mktemp("engine"), env=env)
    with serve("--engine-dir", directory, env=env, gateway=False) as server:
        server.variant = request.param
        yield server


@pytest.fixture(scope="module")
def prompt(tiny_reference):
    return tiny_reference.encode(PROMPT)


@pytest.fixture(scope="module")
def greedy(tiny_reference, prompt):
    return tiny_reference.generate(prompt, 12)


def generate(server, **inputs):
    return server.generate(**{"text_input": PROMPT, "max_tokens": 12, "return_log_probs": True} | inputs)


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_ids_and_all_logprobs(server, tiny_reference, prompt, greedy, stream):
    answer = generate(server, num_top_log_probs=20, return_prompt_log_probs=True, stream=stream)
    rows = tiny_reference.distributions(prompt + greedy)[:-1]
    best = np.argsort(-rows, axis=1)[:, :20]
    assert answer.ids == greedy
    assert answer.text == tiny_reference.tokenizer.decode(greedy, clean_up_tokenization_spaces=False)
    assert (answer.last("input_token_len"), answer.last("output_token_len")) == (len(prompt), 12)
    assert answer.finish_reason == "length"
    scored = answer["prompt_log_probs"] + answer["output_log_probs"]
    np.testing.assert_allclose(scored, rows[range(len(rows)), (prompt + greedy)[1:]], **TOLERANCE)
    assert answer["prompt_top_ids"] + answer["top_ids"] == best.ravel().tolist()
    tops = answer["prompt_top_log_probs"] + answer["top_log_probs"]
    np.testing.assert_allclose(tops, np.take_along_axis(rows, best, 1).ravel(), **TOLERANCE)
    assert answer.last("cum_log_probs") == pytest.approx(answer.log_probs.sum(), abs=1e-3)


def test_max_tokens_0_only_scores_the_prompt(server, tiny_reference, prompt):
    answer = generate(server, max_tokens=0, return_prompt_log_probs=True)
    assert (answer.ids, answer.text, answer.last("output_token_len")) == ([], "", 0)
    np.testing.assert_allclose(
        answer["prompt_log_probs"], tiny_reference.log_probs(prompt[:1], prompt[1:]), **TOLERANCE
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0, "seed": 1},
        {"top_p": 0.99, "seed": 2},
        {"top_k": 500, "min_p": 0.0001, "temperature": 3.0, "seed": 3},
        {"repetition_penalty": 0.01},
        {"presence_penalty": -20.0},
        {"frequency_penalty": -20.0},
        {"logit_bias_ids": [1234], "logit_bias_values": [50.0]},
        {"embedding_bias_words": [" river"], "embedding_bias_weights": [50.0]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_logprob_is_the_models_own_for_the_token_that_was_picked(server, tiny_reference, prompt, options):
    answer = generate(server, num_top_log_probs=1, **options)
    assert answer.ids != answer["top_ids"]
    np.testing.assert_allclose(answer.log_probs, tiny_reference.log_probs(prompt, answer.ids), **TOLERANCE)


def test_a_seed_repeats_and_no_seed_varies(server):
    def sample(**seed):
        return server.call(text_input=PROMPT, max_tokens=8, return_log_probs=True, temperature=1.5, **seed)

    alone = sample(seed=0).answer().ids
    calls = [sample(random_seed=0), sample(seed=2**64 - 1), sample(), sample()]
    together = [call.answer().ids for call in calls]
    assert together[0] == alone
    assert len(set(map(tuple, together))) == 4


@pytest.mark.parametrize("end", [2, 7])
@pytest.mark.parametrize("stream", [False, True])
def test_every_declared_end_id_ends_and_is_counted_once(server, tiny_reference, prompt, greedy, end, stream):
    push = {"logit_bias_ids": [end], "logit_bias_values": [100.0], "stream": stream}
    answer = generate(server, min_tokens=3, **push)
    assert (answer.ids, answer.finish_reason) == ([*greedy[:3], end], "stop")
    assert answer.last("output_token_len") == 4
    np.testing.assert_allclose(answer.log_probs, tiny_reference.log_probs(prompt, answer.ids), **TOLERANCE)
    assert generate(server, ignore_eos=True, **push).ids == [end] * 12


def test_a_chosen_end_id_and_a_stop_string(server, tiny_reference, greedy):
    assert generate(server, end_id=greedy[4]).ids == greedy[:5]
    last = generate(server, end_id=greedy[4], max_tokens=5)
    assert (last.ids, last.finish_reason) == (greedy[:5], "stop")
    before, stop = tiny_reference.tokenizer.decode(greedy[:3]), tiny_reference.tokenizer.decode(greedy[3:5])
    answer = generate(server, stop=stop[1:], stream=True)
    assert (answer.ids, answer.text, answer.finish_reason) == (greedy[:5], before + stop[0], "stop")


def test_a_bad_word_is_banned_bare_and_after_a_space(server, tiny_reference):
    bare, spaced = (tiny_reference.encode(word) for word in ("river", " river"))
    push = {"logit_bias_ids": bare + spaced, "logit_bias_values": [50.0, 50.0]}
    assert set(generate(server, **push).ids) <= {*bare, *spaced}
    assert set(generate(server, bad_words="river", **push).ids).isdisjoint(bare + spaced)


def test_cached_tokens_are_reported_and_change_nothing(server, tiny_reference):
    long = list(range(3000, 3200))
    first, second = (server.generate(prompt_token_ids=long, max_tokens=4, return_log_probs=True) for _ in range(2))
    assert first.last("cached_token_len") == 0
    # A TensorRT engine that gathers context logits reuses no prefix.
    assert second.last("cached_token_len") in ([0] if server.variant == "trt-1.2.1" else [192])
    guess = server.generate(prompt_token_ids=[*long[:40], 5, 5], max_tokens=1)
    assert guess.last("cached_token_len") in (0, 32)  # and not 40, which would confirm a guess token by token
    np.testing.assert_allclose(second.log_probs, tiny_reference.log_probs(long, first.ids), **TOLERANCE)
    scored = server.generate(prompt_token_ids=long, max_tokens=1, return_prompt_log_probs=True)
    np.testing.assert_allclose(scored["prompt_log_probs"], tiny_reference.log_probs(long[:1], long[1:]), **TOLERANCE)


@pytest.mark.parametrize(("width", "penalty"), [(2, 1.0), (3, 0.0), (4, 2.0)])
def test_beam_search(server, tiny_reference, prompt, greedy, width, penalty):
    search = {"num_beams": width, "length_penalty": penalty, "eos_token_id": greedy[2]}
    expected = tiny_reference.generate(prompt, 6, **search)
    answer = generate(server, max_tokens=6, beam_width=width, length_penalty=penalty, end_id=greedy[2], stream=True)
    assert len(answer.responses) == 1
    assert answer.ids == expected
    assert answer.last("output_token_len") == len(expected)
    np.testing.assert_allclose(answer.log_probs, tiny_reference.log_probs(prompt, expected), **TOLERANCE)


def test_guides(server, tiny_reference, prompt):
    def guided(kind, guide):
        return generate(server, max_tokens=80, guided_decoding_guide_type=kind, guided_decoding_guide=guide)

    answer = guided("regex", "(red|blue) [0-9]{3}")
    assert re.fullmatch("(red|blue) [0-9]{3}", answer.text)
    assert answer.finish_reason == "stop"
    np.testing.assert_allclose(answer.log_probs, tiny_reference.log_probs(prompt, answer.ids), **TOLERANCE)
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(guided("json_schema", json.dumps(schema)).text) in ({"a": 1}, {"a": 2})


def test_a_failure_and_a_cancellation_end_only_their_own_requests(server, greedy):
    cancelled = 'tally_requests_total{finish_reason="cancelled"}'
    before = server.metrics()[cancelled]
    leaver = server.call(text_input=PROMPT, ignore_eos=True, stream=True)
    leaver.next()
    leaver.cancel()
    bystander = server.call(text_input=PROMPT, max_tokens=12, return_log_probs=True)
    with pytest.raises(Refused, match="guided_decoding_guide"):
        generate(server, guided_decoding_guide_type="regex", guided_decoding_guide="(")
    assert bystander.answer().ids == greedy
    server.wait_until_idle()
    assert server.metrics()[cancelled] == before + 1


def test_verify_finds_it_sound(server, tiny_model, tmp_path):
    flags = ["--url", server.grpc, "--metrics-url", server.metrics_url, "--json", str(tmp_path / "report.json")]
    assert main(["verify", "--model", str(tiny_model), *flags]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert {finding["point"] for finding in report["findings"] if not finding["skipped"]} == set(range(1, 9))
    assert not report["refused"]
