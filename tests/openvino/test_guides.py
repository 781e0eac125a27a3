"""Guided decoding. A random model knows no JSON, so whatever is valid here is the guide's doing."""

import json
import re
import threading

import jsonschema
import pytest

from tests.openvino.tiny import END, VOCAB_SIZE, assert_matches
from tests.schemas.corpus import ENFORCED
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.text.vocabulary import Vocabulary

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"enum": [1, 2]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
ARRAYS = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(3000)}
OVERFLOWS_THE_STACK = json.dumps({"$ref": "#/$defs/d0", "$defs": ARRAYS | {"d3000": {}}})


@pytest.fixture
def pieces(tiny_llama):
    return Vocabulary.load(tiny_llama[1].tokenizer_file, VOCAB_SIZE).plain


def guided(kind, text="", end_ids=(END,), **options):
    return EngineRequest([1, 2], 200, end_ids, sampling=Sampling(guide=Guide(kind, text), **options))


def text_of(result, pieces):
    assert result.error is None
    assert result.ids[-1] in result.request.end_ids
    assert all(pieces[token] for token in result.ids[:-1])
    return b"".join(pieces[token] for token in result.ids[:-1]).decode()


def assert_refused(result, reason):
    assert isinstance(result.error, InvalidRequest)
    assert result.error.field == "guided_decoding_guide"
    assert reason in str(result.error)


def test_texts_match_their_guides(start, pieces):
    pattern = r"[0-9]{3}/(中文|yes|no)"
    requests = [guided("regex", pattern, temperature=1, seed=seed) for seed in range(4)]
    requests += [guided("json_schema", json.dumps(SCHEMA), temperature=1, seed=seed) for seed in range(4)]
    texts = [text_of(result, pieces) for result in start().run(*requests)]
    assert all(re.fullmatch(pattern, text) for text in texts[:4])
    assert all(list(json.loads(text)) == ["name", "age"] for text in texts[4:])


def test_a_schema_that_llguidance_refuses_is_rewritten_and_enforced(start, pieces):
    name = "pydantic: set of literals, bounded"
    schema = json.dumps(ENFORCED[name] | {"additionalProperties": False})
    for result in start().run(*(guided("json_schema", schema, temperature=1, seed=seed) for seed in range(4))):
        jsonschema.validate(json.loads(text_of(result, pieces)), ENFORCED[name])


@pytest.mark.parametrize("blank", [b" ", b"\n"])
def test_json_cannot_ramble_in_whitespace(start, pieces, blank):
    (result,) = start().run(guided("json", logit_bias={pieces.index(blank): 200, pieces.index(b"}"): 100}))
    assert text_of(result, pieces) == "{" + blank.decode() + "}"


def test_requests_own_end_id_waits_for_a_match(start, pieces):
    end = pieces.index(b"a")
    (result,) = start().run(guided("regex", "[ab]{3}", end_ids=(end,), logit_bias={end: 100}))
    assert text_of(result, pieces) == "bbb"


def test_a_check_compiles_the_guide_and_starts_nothing(start):
    engine = start().engine
    assert engine.check(EngineRequest([1], 20)) is None
    assert engine.check(guided("regex", "a")).exception(60) is None
    assert "unclosed group" in str(engine.check(guided("regex", "(")).exception(60))
    assert not engine.cache_blocks_used()


def test_bad_guides_are_refused_and_harm_nobody(start, model):
    cases = {
        "unclosed group": guided("regex", "("),
        "EOF while parsing": guided("json_schema", "{"),
        "uniqueItems": guided("json_schema", '{"type": "array", "uniqueItems": true}'),
        "too deeply nested": guided("json_schema", OVERFLOWS_THE_STACK),
    }
    driver = start()
    *results, healthy = driver.run(*cases.values(), EngineRequest([1], 20))
    for reason, result in zip(cases, results, strict=True):
        assert_refused(result, reason)
    assert_matches(model, healthy)
    assert driver.engine.cache_blocks_used() == 0


def test_slow_compilation_is_stopped_and_holds_nobody_up(start):
    driver = start(max_guide_seconds=0.5)
    slow, _ = driver.run(guided("regex", "a?" * 60_000), EngineRequest([1], 20))
    assert_refused(slow, "within 0.5 s (max_guide_seconds)")
    assert driver.history[-1].error


def test_slow_mask_ends_its_request_and_holds_nobody_up(start, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr("triton_tally.sampling.guides.GuideState._mask_after", lambda *_: release.wait(30))
    driver = start(max_guide_seconds=2)
    slow = driver.submit(guided("regex", "[a-z]+"))
    while not driver.results[slow].ids:
        driver.read()
    driver.run(EngineRequest([1], 20))
    assert not driver.results[slow].ended
    assert_refused(driver.finish(slow), "find the next tokens within 2 s")
    release.set()
