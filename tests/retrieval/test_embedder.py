import queue
import threading
from unittest import mock

import numpy as np
import pytest

from tests.pipeline.manual_step import ListRecorder
from tests.retrieval.support import SIZE, outputs_of, words
from triton_tally.embed.batcher import Batcher
from triton_tally.embed.embedder import Embedder
from triton_tally.protocol.billing import Billing
from triton_tally.protocol.errors import InvalidRequest, PromptTooLong
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings

pytestmark = pytest.mark.cpu

TEXTS = ["red fox", words(20)]


def reference(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder)


def embed(folder, settings=None, **values):
    model = Embedder(Settings(embedding_model=folder, **settings or {}))
    return outputs_of(model, **{"input_text": TEXTS, "return_num_input_tokens": True} | values)


def assert_has_prompt(got, folder, prompt):
    model, texts = reference(folder), [prompt + text for text in TEXTS]
    np.testing.assert_allclose(got["embedding"], model.encode(texts, prompt=""), atol=1e-5)
    assert got["num_input_tokens"].ravel().tolist() == list(map(len, model.tokenizer(texts).input_ids))


@pytest.mark.parametrize(
    ("values", "prompt"),
    [
        ({}, "sun sun: "),
        ({"prompt_name": "query"}, "query: "),
        ({"prompt_name": "search_query"}, "query: "),
        ({"prompt_name": "passage"}, "passage: "),
        ({"prompt_name": "document"}, "passage: "),
    ],
)
def test_the_models_own_prompt_is_read_and_counted(search_embedder, values, prompt):
    assert_has_prompt(embed(search_embedder, **values), search_embedder, prompt)


@pytest.mark.parametrize(
    ("model", "configured", "name", "prompt"),
    [
        ("plain_embedder", '{"query": "query: "}', "query", "query: "),
        ("plain_embedder", '{"query": "query: "}', "passage", ""),
        ("plain_embedder", '{"query": ""}', "query", ""),
        ("search_embedder", '{"document": "sea: "}', "passage", "sea: "),
        ("search_embedder", '{"document": "sea: "}', "query", "query: "),
    ],
)
def test_a_configured_prompt(request, model, configured, name, prompt):
    folder = request.getfixturevalue(model)
    assert_has_prompt(embed(folder, {"embedding_prompts": configured}, prompt_name=name), folder, prompt)


@pytest.mark.parametrize(
    ("model", "settings", "values", "options"),
    [
        ("plain_embedder", {}, {"normalize": True}, {"normalize_embeddings": True}),
        ("plain_embedder", {}, {"normalize": False}, {}),
        ("plain_embedder", {"embedding_dimensions": "any"}, {"dimensions": 5}, {}),
        ("plain_embedder", {"embedding_dimensions": "2, 6"}, {"dimensions": 6}, {}),
        ("search_embedder", {}, {"dimensions": 4}, {"normalize_embeddings": True}),
        ("search_embedder", {}, {"dimensions": 4, "normalize": False}, {}),
    ],
)
def test_normalize_and_dimensions(request, model, settings, values, options):
    folder = request.getfixturevalue(model)
    expected = reference(folder).encode(TEXTS, truncate_dim=values.get("dimensions"), **options)
    np.testing.assert_allclose(embed(folder, settings, **values)["embedding"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        ("plain_embedder", {"prompt_name": "query"}, "declares no prompts.*--embedding-prompts"),
        ("search_embedder", {"prompt_name": "code"}, "one of document, passage, query, topic, got 'code'"),
        ("plain_embedder", {"dimensions": 4}, f"this model's {SIZE}, got 4"),
        ("search_embedder", {"dimensions": 5}, f"one of 4, 8, {SIZE}, got 5"),
        ("search_embedder", {"prompt_name": "query", "truncate_prompt_tokens": 4}, "from 5 to 64, got 4"),
        ("search_embedder", {"input_text": [words(60)]}, "got 65"),
    ],
)
def test_refusals(request, model, values, message):
    with pytest.raises(InvalidRequest, match=message):
        embed(request.getfixturevalue(model), **values)


def test_a_text_never_makes_a_multimodal_model_open_a_file(plain_embedder, tmp_path):
    (picture := tmp_path / "cat.png").touch()
    assert embed(plain_embedder, input_text=[str(picture)])["embedding"].shape == (1, SIZE)
    multimodal = mock.patch("sentence_transformers.base.model.BaseModel.modalities", ["text", "image"])
    with multimodal, pytest.raises(InvalidRequest, match="would load the one at index 1 as image"):
        embed(plain_embedder, input_text=["cat", str(picture)])


def test_a_config_may_allow_any_size(save_bert):
    folder = save_bert(is_matryoshka=True)
    assert embed(folder, dimensions=3)["embedding"].shape == (2, 3)
    with pytest.raises(InvalidRequest, match=f"from 1 to {SIZE}, got 0"):
        embed(folder, dimensions=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedding_prompts": "query: "}, "--embedding-prompts must be JSON such as"),
        ({"embedding_prompts": '{"query": 1}'}, "--embedding-prompts must be JSON such as"),
        ({"embedding_dimensions": "8,17"}, f"--embedding-dimensions must be a whole number from 1 to {SIZE}, got '17'"),
    ],
)
def test_a_bad_setting(plain_embedder, settings, message):
    with pytest.raises(TallyError, match=message):
        embed(plain_embedder, settings)


def test_requests_that_wait_together_keep_their_own_prompts_and_errors(search_embedder, tmp_path):
    model = reference(search_embedder)
    model.tokenizer.add_tokens(["<unlearnt>"])  # the model has no row for it, and raises
    model[0].processing_kwargs = {"text": {"max_length": 30}}  # the other way for a model to give its context
    model.save(str(tmp_path), create_model_card=False)
    recorder, answers, all_queued = ListRecorder(), queue.SimpleQueue(), threading.Event()
    settings = Settings(embedding_model=str(tmp_path))
    batcher = Batcher(Embedder(settings), settings, "small", recorder, lambda _: None, lambda _: None)
    batcher.submit({"input_text": ["a"], "tokenize_only": True}, Billing(), lambda _: all_queued.wait())
    requests = {
        "first": ("cat sits", "query"),
        "bad": ("a <unlearnt> cat", "query"),
        "long": (words(27), "query"),
        "last": (words(26), "passage"),
    }
    for name, (text, prompt) in requests.items():
        values = {"input_text": [text], "prompt_name": prompt}
        batcher.submit(values, Billing(name), lambda result, name=name: answers.put((name, result)))
    all_queued.set()
    results = dict(answers.get(timeout=120) for _ in requests)

    assert (type(results["bad"]), type(results["long"])) == (IndexError, PromptTooLong)
    for name in ("first", "last"):
        text, prompt = requests[name]
        expected = model.encode([text], prompt_name=prompt)
        np.testing.assert_allclose(results[name].outputs()["embedding"], expected, atol=1e-5)
    assert {record.account: record.prompt_tokens for record in recorder.ended} == {"first": 7, "bad": 0, "last": 30}
