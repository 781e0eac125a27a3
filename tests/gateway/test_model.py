"""SmolLM2 through the `openai` client, against transformers."""

import base64
import json
import re

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from pydantic import BaseModel

from tests.gateway.support import CHAT, EMBEDDINGS, WITH_USAGE, Api, join, says
from tests.harness import MINILM
from tests.ranks import assert_ranks

pytestmark = pytest.mark.cpu

TOLERANCE = 1e-3
QUESTION = "Tell me a short story."
PROMPT = "Once upon a time"


def texts(answer):
    return [choice["text"] for choice in answer["choices"]]


def test_sampled_chat_logprobs_and_usage_equal_the_tensors_and_transformers(model, smol, smol_reference):
    options = {"seed": 3, "max_tokens": 12, "temperature": 1.3}
    answer = model.chat(QUESTION, logprobs=True, top_logprobs=5, **options)
    entries = answer["choices"][0]["logprobs"]["content"]
    direct = smol.generate(messages=says(QUESTION), return_log_probs=True, **options)
    prompt = smol_reference.tokenizer.apply_chat_template(says(QUESTION), add_generation_prompt=True)["input_ids"]
    rows = smol_reference.distributions(prompt + direct.ids)[len(prompt) - 1 : -1]

    assert answer["choices"][0]["message"]["content"] == direct.text
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (len(prompt), len(rows))
    assert any(entry["token"] != entry["top_logprobs"][0]["token"] for entry in entries)
    for entry, token, row in zip(entries, direct.ids, rows, strict=True):
        best = np.argsort(-row)[:5]
        assert entry["logprob"] == pytest.approx(row[token], abs=TOLERANCE)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row[best], abs=TOLERANCE)
        for top in entry["top_logprobs"]:
            equally_likely = np.flatnonzero(abs(row - top["logprob"]) <= TOLERANCE)
            assert top["token"] in map(smol_reference.tokenizer.decode, equally_likely)

    chunks = model.chat(QUESTION, logprobs=True, **options, **WITH_USAGE)
    streamed = join(chunks)[0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in streamed] == [entry["bytes"] for entry in entries]
    assert 0 < chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] < len(prompt)


def test_scores_equal_transformers(model, smol_reference):
    prompts = [smol_reference.encode(text) for text in ("Oslo is the capital of Norway.", "Cats bark 🦜")]
    answer = model.complete(prompts, echo=True, max_tokens=0, logprobs=2)
    for ids, choice in zip(prompts, answer["choices"], strict=True):
        (first, *scores), (_, *tops) = (choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"])
        assert first is None
        assert scores == pytest.approx(smol_reference.log_probs(ids[:1], ids[1:]), abs=TOLERANCE)
        best = smol_reference.distributions(ids)[:-1].max(axis=1)
        assert [max(top.values()) for top in tops] == pytest.approx(best, abs=TOLERANCE)


def test_a_classifier_gets_each_labels_logprob_in_one_request(model, smol_reference):
    labels = [smol_reference.encode(label)[0] for label in ("Yes", "No", " zebra")]
    fields = {"logprob_token_ids": labels, "allowed_token_ids": labels, "return_token_ids": True}
    answer = model.chat("Is Oslo in Norway?", max_tokens=2, logprobs=True, temperature=0, extra_body=fields)
    prompt, choice = answer["prompt_token_ids"], answer["choices"][0]
    assert set(choice["token_ids"]) <= set(labels)
    rows = smol_reference.distributions(prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    assert (rows[0] > rows[0][labels[2]]).sum() > 1000
    for entry, row in zip(choice["logprobs"]["content"], rows, strict=True):
        assert [top["token"] for top in entry["top_logprobs"]] == ["Yes", "No", " zebra"]
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row[labels], abs=TOLERANCE)


def test_ids_that_come_out_and_go_back_in_give_the_same_logprobs_and_their_ranks(model, smol_reference):
    out = model.chat(
        QUESTION, max_tokens=8, logprobs=True, temperature=2, seed=1, extra_body={"return_token_ids": True}
    )
    generated = out["choices"][0]["token_ids"]
    ids = out["prompt_token_ids"] + generated
    first, *scored = model.complete(ids, max_tokens=0, extra_body={"prompt_logprobs": 2})["choices"][0][
        "prompt_logprobs"
    ]
    assert first is None
    own = [position[str(token)] for position, token in zip(scored, ids[1:], strict=True)]
    logprobs = [entry["logprob"] for entry in out["choices"][0]["logprobs"]["content"]]
    assert [entry["logprob"] for entry in own[-len(generated) :]] == pytest.approx(logprobs, abs=TOLERANCE)
    rows = smol_reference.distributions(ids)[:-1]
    assert_ranks(rows, ids[1:], [entry["rank"] for entry in own])
    for position, row in zip(scored, rows, strict=True):
        assert {1, 2} <= {entry["rank"] for entry in position.values()}
        assert [e["logprob"] for e in position.values()] == pytest.approx(row[list(map(int, position))], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("choice", ["a.m.", "p.m."], r"[ap]\.m\."),
        ("regex", "[0-9]{2}", "[0-9]{2}"),
        ("json", {"enum": [17]}, "17"),
        ("json", '{"enum": [17]}', "17"),
        ("grammar", 'root ::= "<" digit ">"\ndigit ::= [0-9]', "<[0-9]>"),
    ],
)
def test_structured_outputs_and_their_older_names(model, kind, guide, pattern):
    fields = {"structured_outputs": {kind: guide, "json_object": None, "disable_fallback": False}}
    assert re.fullmatch(pattern, model.chat(QUESTION, extra_body=fields)["choices"][0]["message"]["content"])
    assert re.fullmatch(pattern, texts(model.complete(PROMPT, extra_body={f"guided_{kind}": guide}))[0])


def test_choices_are_sampled_by_default_and_choice_i_has_the_seed_plus_i(model):
    three = texts(model.complete(PROMPT, n=3, seed=10, max_tokens=8))
    assert len(set(three)) == 3
    assert texts(model.complete(PROMPT, seed=12, max_tokens=8)) == three[2:]


@pytest.mark.parametrize("narrowing", [{"temperature": 0}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_each_way_to_keep_only_the_best_token_is_greedy(model, narrowing):
    answer = model.complete(PROMPT, max_tokens=6, logprobs=1, seed=1, extra_body={"temperature": 2} | narrowing)
    assert [len(top) for top in answer["choices"][0]["logprobs"]["top_logprobs"]] == [1] * 6


def test_each_penalty_breaks_a_loop(model):
    options = {"prompt": "cat dog cat dog cat", "temperature": 0, "max_tokens": 8}
    loop = texts(model.complete(**options))
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert texts(model.complete(**options, extra_body={penalty: 2})) != loop, penalty


def test_bias_min_tokens_and_ignore_eos_decide_when_the_end_token_ends_it(model):
    def length(**extensions):
        answer = model.complete(PROMPT, max_tokens=5, logit_bias={"2": 100}, extra_body=extensions)
        return answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]

    assert (length(), length(min_tokens=2), length(ignore_eos=True)) == ((1, "stop"), (3, "stop"), (5, "length"))


def test_response_formats_hold_a_story_teller_to_json(model):
    class Verdict(BaseModel):
        happy: bool

    answer = model.client.chat.completions.parse(
        model="ensemble", messages=says(QUESTION), response_format=Verdict, temperature=0, max_tokens=60
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    closing = {"109": 20}  # "}", so that the object is short
    chunks = model.chat(
        QUESTION, response_format={"type": "json_object"}, logit_bias=closing, seed=0, max_tokens=60, stream=True
    )
    assert isinstance(json.loads(join(chunks)[0]["text"]), dict)


def test_a_schema_that_cannot_compile_is_a_400_on_response_format(model):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "unicorn"}}}
    status, body = model.call(CHAT, {"messages": says("Hi"), "response_format": form, "max_tokens": 5})
    assert (status, body["error"]["param"]) == (400, "response_format")


def test_embeddings_equal_sentence_transformers_in_both_encodings(model):
    from sentence_transformers import SentenceTransformer

    inputs, reference = ["Hello world", "A longer sentence, about Oslo."], SentenceTransformer(MINILM)
    answer = model.create("embeddings", model="all-MiniLM-L6-v2", input=inputs, encoding_format="float", dimensions=384)
    CreateEmbeddingResponse.model_validate(answer.to_dict(), strict=True)
    np.testing.assert_allclose([item.embedding for item in answer.data], reference.encode(inputs), atol=1e-5)
    assert answer.usage.prompt_tokens == sum(map(len, reference.tokenizer(inputs)["input_ids"]))

    (packed,) = (
        Api(model.url, asynchronous=True)
        .create("embeddings", model="embeddings", input=inputs[0], encoding_format="base64")
        .data
    )
    vector = np.frombuffer(base64.b64decode(packed.embedding), "<f4")
    np.testing.assert_allclose(vector, answer.data[0].embedding, atol=1e-5)
    status, body = model.call(EMBEDDINGS, {"model": MINILM, "input": "Hi", "dimensions": 3})
    assert (status, body["error"]["param"]) == (400, "dimensions")
    assert MINILM in [card.id for card in model.client.models.list()]
