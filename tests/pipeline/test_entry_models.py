"""`ensemble_sync`, `ensemble_legacy` and `embeddings`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.harness import MINILM, refused, serve, wait_for

SENTENCES = ["A cat sits.", "", "你好 " * 3, "word " * 600, *(f"Sentence number {i}." * (i % 4) for i in range(70))]


def infer(server, model, **inputs):
    tensors = []
    for name, value in inputs.items():
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        tensors.append(
            http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        )
    with http.InferenceServerClient(server.http.removeprefix("http://")) as client:
        result = client.infer(model, tensors)
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def test_ensemble_sync_gives_the_ensembles_outputs_with_text_first(replay):
    (expected,) = replay.generate(text_input="one 你好", num_top_log_probs=2).responses
    got = infer(
        replay, "ensemble_sync", text_input=["one 你好"], num_top_log_probs=np.int32([2]), stream=np.array([True])
    )
    assert next(iter(got)) == "text_output"
    assert got.pop("text_output").tolist() == expected.pop("text_output").tolist()
    assert {name: a.tolist() for name, a in got.items()} == {name: a[0].tolist() for name, a in expected.items()}


def test_ensemble_sync_refuses_by_name(replay):
    with refused("invalid_request", "seed", showing="must be at least 0, got -1"):
        infer(replay, "ensemble_sync", text_input=["a"], seed=np.int32([-1]))
    with refused("invalid_request", "top_p", showing="got 2"):
        infer(replay, "ensemble_sync", text_input=["a"], top_p=np.float32([2]))


def test_ensemble_sync_serves_requests_at_once(replay):
    body = {"text_input": "a", "ignore_eos": True, "max_tokens": 2000}
    with ThreadPoolExecutor(16) as pool:
        replies = [pool.submit(replay.post, "ensemble_sync/generate", body) for _ in range(16)]
        wait_for(lambda: replay.metrics()["tally_requests_running"] == 16, 10)
    assert [reply.result()[0] for reply in replies] == [200] * 16


@pytest.mark.slow
def test_ensemble_sync_survives_a_crowd():
    """MALLOC_PERTURB_ makes a use of freed memory in the stub crash it, within a few hundred calls."""
    body = {"text_input": "a b c", "return_log_probs": True, "max_tokens": 3}
    with (
        serve(
            "--engine=replay",
            env={"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
            gateway=False,
        ) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        statuses = set(pool.map(lambda _: server.post("ensemble_sync/generate", body)[0], range(1500)))
    assert statuses == {200}


def test_ensemble_legacy_takes_unsigned_counts(replay):
    inputs = {"model": "ensemble_legacy", "text_input": "one two three", "top_k": 2**32 - 1, "beam_width": 1}
    assert replay.generate(**inputs, max_tokens=2, stream=True).text == "one two"
    assert replay.generate(**inputs, max_tokens=2**32 - 1).text == "one two three"
    with refused("invalid_request", "beam_width", showing="got 9"):
        replay.generate(**inputs | {"beam_width": 9})


def test_embeddings_without_a_model_says_how_to_add_one(replay):
    with refused("invalid_request", "model", showing="--embedding-model"):
        infer(replay, "embeddings", input_text=["a"])


@pytest.mark.cpu
def test_embeddings_equal_sentence_transformers(smol):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM)
    expected = model.encode(SENTENCES)
    yes = np.array([True])
    got = infer(smol, "embeddings", input_text=SENTENCES, return_num_input_tokens=yes, truncate=yes)
    np.testing.assert_allclose(got["embedding"], expected, atol=1e-4, rtol=0)
    counts = [min(len(model.tokenizer.encode(text)), model.max_seq_length) for text in SENTENCES]
    assert got["num_input_tokens"].tolist() == [[count] for count in counts]
    with ThreadPoolExecutor(8) as pool:
        singles = list(
            pool.map(lambda text: infer(smol, "embeddings", input_text=[text], truncate=yes), SENTENCES[:16])
        )
    assert [list(single) for single in singles] == [["embedding"]] * 16
    np.testing.assert_allclose([s["embedding"][0] for s in singles], expected[:16], atol=1e-4, rtol=0)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ([], "at least 1 entry"),
        (["a"] * 2049, "at most 2048 entries"),
        ([b"\xff"], "must be UTF-8"),
        (["a " * 255], "256 tokens.*got 257"),
    ],
)
def test_embeddings_refuse_by_name(smol, texts, words):
    with pytest.raises(InferenceServerException, match=f"input_text.*{words}"):
        infer(smol, "embeddings", input_text=texts)


def test_ensemble_sync_takes_a_parameter_that_is_a_float(replay):
    assert replay.post("ensemble_sync/generate", {"text_input": "a", "weight": 0.5, "typical_p": 1.0})[0] == 200
    status, body = replay.post("ensemble_sync/generate", {"text_input": "a", "typical_p": 0.5})
    assert (status, b"[invalid_request:typical_p] " in body) == (400, True)
