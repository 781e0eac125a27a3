"""Each architecture gives transformers' numbers, or is refused."""

import subprocess
import sys

import pytest

from tests.openvino.tiny import assert_matches, build, random_ids, save_checkpoint
from triton_tally.protocol.engine import EngineRequest
from triton_tally.protocol.errors import TallyError

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu

PLAIN_HEADS = {"num_key_value_heads": ..., "head_dim": ...}
MIXED_LAYERS = {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [2.0] * 8,
    },
    "original_max_position_embeddings": 128,
}
WORKING = {
    "llama": {"head_dim": 8},
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 50},
    "gpt2": PLAIN_HEADS | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": PLAIN_HEADS,
    "gemma": {"num_key_value_heads": 1},
    "gemma3_text": MIXED_LAYERS | {"final_logit_softcapping": 5.0},
    "phi3": {},
}
REFUSED = {
    "gemma2": ({}, "soft-capped"),
    "bloom": (PLAIN_HEADS, "attention interface"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "conv layers"),
    "phi3": (LONGROPE, "--max-seq-len 128"),
}


def scored(length, seed):
    return EngineRequest(random_ids(length, seed), 20, log_probs=True, prompt_log_probs=True, top_log_probs=3)


@pytest.mark.parametrize("model_type", WORKING)
def test_architecture_matches_transformers(tmp_path, start, model_type):
    model = save_checkpoint(tmp_path / "model", model_type, **WORKING[model_type])
    directory, requests = build(tmp_path / "model"), [scored(40, 0), scored(450, 1)]
    for result in start(directory).run(*requests):
        assert_matches(model, result)
    reproducible = start(directory, reproducible=True)
    together, alone = reproducible.together(*requests), [reproducible.run(request)[0] for request in requests]
    assert [(one.scores, one.prompt_scores) for one in together] == [(one.scores, one.prompt_scores) for one in alone]


@pytest.mark.parametrize("model_type", REFUSED)
def test_unsupported_architecture_is_refused(tmp_path, model_type):
    changes, reason = REFUSED[model_type]
    save_checkpoint(tmp_path / "model", model_type, **changes)
    with pytest.raises(TallyError, match=f"cannot run this {model_type} model: .*{reason}"):
        build(tmp_path / "model")
    assert not (tmp_path / "model-engine").exists()


def test_wrong_export_is_caught(tmp_path, monkeypatch):
    from triton_tally.engines.openvino import export, paging

    save_checkpoint(tmp_path / "model", "llama")
    monkeypatch.setattr(export, "Layer", lambda *fields: paging.Layer(*fields[:-1], window=30))
    with pytest.raises(TallyError, match="logprobs differ from transformers'"):
        build(tmp_path / "model")


def test_checkpoint_with_missing_weights_is_refused(tmp_path):
    model = save_checkpoint(tmp_path / "model", "llama")
    model.config.num_hidden_layers += 1
    model.config.save_pretrained(tmp_path / "model")
    with pytest.raises(TallyError, match="lacks weights"):
        build(tmp_path / "model")


def test_half_precision_checkpoint_is_stored_in_half_the_space(tmp_path, start, tiny_llama):
    model = save_checkpoint(tmp_path / "model", "llama", "bfloat16")
    half, full = build(tmp_path / "model"), tiny_llama[1]
    assert (half.manifest.details["weights"], full.manifest.details["weights"]) == ("float16", "float32")
    assert half.manifest.files["model.bin"] < 0.51 * full.manifest.files["model.bin"]
    assert_matches(model, *start(half).run(scored(480, 0)))


def test_damaged_model_file_says_what_to_do(tmp_path, start):
    save_checkpoint(tmp_path / "model", "llama")
    directory = build(tmp_path / "model")
    (directory.path / "model.xml").write_bytes(bytes(directory.manifest.files["model.xml"]))
    with pytest.raises(TallyError, match=r"damaged.*build it again"):
        start(directory)


def test_serving_imports_neither_torch_nor_transformers():
    code = "import sys, triton_tally.engines.openvino.engine; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"openvino", "torch", "transformers"} & set(modules) == {"openvino"}
