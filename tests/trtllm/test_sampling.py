"""Each sampling option has its documented effect on every variant, although their samplers ignore most."""

import json
import re

import pytest
import torch

from tests.harness import refused
from tests.trtllm.support import END, PROMPT
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling
from triton_tally.protocol.errors import InvalidRequest


def generate(running, length=12, end_ids=(), **sampling):
    return running.run(EngineRequest(PROMPT, length, end_ids, sampling=Sampling(**sampling))).ids


def test_a_seed_fixes_the_text_whatever_else_is_asked_or_running(running):
    sampling = Sampling(temperature=1.0, seed=2**64 - 1)
    keys = [running.submit(EngineRequest(PROMPT, 12, sampling=sampling, log_probs=on)) for on in (False, True)]
    other = generate(running, temperature=1.0, seed=3)
    first, second = (running.collect(key).ids for key in keys)
    assert first == second == generate(running, temperature=1.0, seed=2**64 - 1) != other


@pytest.mark.parametrize("more", [{}, {"min_p": 0.001}])
def test_requests_without_a_seed_differ(running, more):
    assert generate(running, temperature=2.0, **more) != generate(running, temperature=2.0, **more)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-44}])
def test_narrow_sampling_is_greedy(running, reference, narrow):
    assert generate(running, **{"temperature": 5.0} | narrow) == reference.greedy(PROMPT, 12)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_penalties_follow_the_bias_and_count_the_right_tokens(running, reference, penalty):
    bias = dict.fromkeys([*PROMPT[:2], 9, 10], 12.0)

    def change(row, new):
        row[list(bias)] += 12
        for token in set(PROMPT + new if penalty == "repetition_penalty" else new):
            if penalty == "repetition_penalty":
                row[token] *= 1 / 3 if row[token] > 0 else 3
            else:
                row[token] -= 3 * (new.count(token) if penalty == "frequency_penalty" else 1)
        return row

    ids = generate(running, 20, logit_bias=bias, **{penalty: 3.0})
    assert ids == reference.greedy(PROMPT, 20, change) != generate(running, 20, logit_bias=bias)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_come_before_the_temperature(running, reference, penalty):
    """So cold, and with so narrow a top-p, the sample is the best token. TensorRT alone would penalize far less."""

    def change(row, new):
        row[new] += 4 * (torch.bincount(torch.tensor(new))[new] if new and penalty == "frequency_penalty" else 1)
        return row

    ids = generate(running, temperature=0.02, top_p=1e-6, **{penalty: -4.0})
    assert ids == reference.greedy(PROMPT, 12, change) != reference.greedy(PROMPT, 12)


def test_a_bad_word_is_banned_only_after_its_start(running):
    bias = {1: 300.0, 2: 200.0, 3: 100.0}
    words = ((1, 1, 1), (1, 2), (PROMPT[-1], 1))
    assert generate(running, 7, logit_bias=bias, bad_words=words) == [2, 1, 1, 3, 1, 1, 3]
    assert generate(running, 2, logit_bias=bias, bad_words=((1,),)) == [2, 2]


def test_only_allowed_ids_are_picked(running, reference):
    allowed = (3, 130, 259)

    def change(row, new):
        return torch.where(torch.isin(torch.arange(len(row)), torch.tensor(allowed)), row, -torch.inf)

    assert generate(running, allowed_ids=allowed) == reference.greedy(PROMPT, 12, change)
    assert set(generate(running, 40, temperature=50.0, seed=1, allowed_ids=allowed)) == set(allowed)
    seven, letter = reference.tokenizer.encode("7a")
    assert generate(running, 2, guide=Guide("regex", "[0-9]+"), allowed_ids=(seven, letter)) == [seven, seven]
    with refused("invalid_request", "allowed_token_ids"):
        generate(running, guide=Guide("regex", "[0-9]+"), allowed_ids=(letter,))


def test_min_tokens_holds_back_every_end_id(running):
    sampling = Sampling(logit_bias={7: 300.0, 8: 200.0, 9: 100.0})
    assert running.run(EngineRequest(PROMPT, 9, (8, 7), 3, sampling)).ids == [9, 9, 9, 7]


def test_min_tokens_alone_is_honoured(running, reference):
    first = reference.greedy(PROMPT, 1)[0]
    assert running.run(EngineRequest(PROMPT, 2, (first,), 1)).ids[0] != first


def test_a_guided_text_matches_and_ends_in_the_requests_end_id(running, reference):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    guide = Guide("json_schema", json.dumps(schema | {"type": "object"}))
    *text, end = generate(running, 200, (259,), temperature=1.0, seed=1, guide=guide)
    assert end == 259 and json.loads(reference.tokenizer.decode(text))["ok"] in (True, False)
    *text, end = generate(running, 200, (END,), guide=Guide("regex", "é{2}[0-9]"))
    assert end == END and re.fullmatch("éé[0-9]", reference.tokenizer.decode(text))
    assert reference.tokenizer.decode(generate(running, 1, (END,), guide=Guide("json"))) == "{"


@pytest.mark.parametrize("guide", [Guide("regex", "(a"), Guide("json_schema", "{"), Guide("json_schema", "[]")])
def test_a_broken_guide_is_refused_by_name(running, guide):
    with pytest.raises(InvalidRequest, match="guided_decoding_guide cannot be used"):
        generate(running, guide=guide)
    with pytest.raises(InvalidRequest, match="guided_decoding_guide cannot be used"):
        running.engine.check(EngineRequest(PROMPT, 1, sampling=Sampling(guide=guide))).result(60)


def test_a_dead_end_fails_its_request_and_no_other(running, reference):
    neighbour = running.submit(EngineRequest(PROMPT, 40))
    banned = tuple(reference.tokenizer.encode("b"))
    with refused("invalid_request", "bad_words"):
        generate(running, guide=Guide("regex", "ab"), bad_words=(banned,))
    assert running.collect(neighbour).ids == reference.greedy(PROMPT, 40)
