"""Each architecture gives transformers' numbers, or is refused."""

import subprocess
import sys

import pytest

from tests.openvino.tiny import assert_matches, build, random_ids, save_checkpoint
from triton_tally.protocol.engine import EngineRequest
from triton_tally.runtime.errors import TallyError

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
# Several of these differ from Llama in one detail, which must keep their layers from running as Llama's.
ALSO_WORKING = {
    "llama": {"hidden_act": "gelu"},
    "granite": {"residual_multiplier": 0.5, "attention_multiplier": 0.3, "embedding_multiplier": 2.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "cohere": {},
    "stablelm": {"head_dim": ...},
    "starcoder2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "phi": PLAIN_HEADS,
    "opt": PLAIN_HEADS | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gpt_bigcode": PLAIN_HEADS,
    "falcon": PLAIN_HEADS,
    "gptj": PLAIN_HEADS | {"rotary_dim": 8},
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


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ALSO_WORKING)
def test_further_architecture_matches_transformers(tmp_path, start, model_type):
    model = save_checkpoint(tmp_path / "model", model_type, "bfloat16", **ALSO_WORKING[model_type])
    assert_matches(model, *start(build(tmp_path / "model")).run(scored(100, 0)))


@pytest.mark.parametrize("model_type", REFUSED)
def test_unsupported_architecture_is_refused(tmp_path, model_type):
    changes, reason = REFUSED[model_type]
    save_checkpoint(tmp_path / "model", model_type, **changes)
    with pytest.raises(TallyError, match=f"cannot run this {model_type} model: .*{reason}"):
        build(tmp_path / "model")
    assert not (tmp_path / "model-engine").exists()


@pytest.mark.parametrize("quantization", [None, "INT8"])
def test_wrong_export_is_caught(tmp_path, monkeypatch, quantization):
    from triton_tally.engines.openvino import export, paging

    save_checkpoint(tmp_path / "model", "llama")
    monkeypatch.setattr(export, "Layer", lambda *fields: paging.Layer(*fields[:-1], window=30))
    with pytest.raises(TallyError, match="logprobs differ from transformers'"):
        build(tmp_path / "model", quantization=quantization)


def test_half_precision_checkpoint_is_stored_in_half_the_space(tmp_path, start, tiny_llama):
    model = save_checkpoint(tmp_path / "model", "llama", "bfloat16")
    half, full = build(tmp_path / "model"), tiny_llama[1]
    assert (half.manifest.details["weights"], full.manifest.details["weights"]) == ("float16", "float32")
    assert half.manifest.files["model.bin"] < 0.51 * full.manifest.files["model.bin"]
    assert_matches(model, *start(half).run(scored(480, 0)))


def test_checkpoint_has_left_memory_when_its_export_is_loaded(tmp_path, monkeypatch):
    import gc

    import torch

    from triton_tally.engines.openvino import runner

    def count_matrices(*_):
        tensors = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter]
        raise TallyError(f"{sum(tensor.shape == (1234, 64) for tensor in tensors)} matrices are left")

    save_checkpoint(tmp_path / "model", "llama", "bfloat16", vocab_size=1234, num_hidden_layers=1)
    monkeypatch.setattr(runner, "Runner", count_matrices)
    with pytest.raises(TallyError, match=": 0 matrices are left"):
        build(tmp_path / "model")


def test_16_bit_checkpoint_computes_in_float32_without_being_held_in_it(tmp_path):
    """Gemma scales its embeddings by a number that it computes as it is constructed, and 16 bits would round."""
    import torch

    from triton_tally.engines.openvino import checkpoint

    reference = save_checkpoint(tmp_path, "gemma3_text", "bfloat16", hidden_size=96)
    weights, ids = (tmp_path / "model.safetensors").read_bytes(), torch.tensor([random_ids(40, 0)])
    model = checkpoint.load(tmp_path, reference.config, trust_remote_code=False)
    assert {parameter.dtype for parameter in model.parameters() if parameter.ndim > 1} == {torch.float16}
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=1e-4, rtol=0)
    assert (tmp_path / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("kind", ["config.json understates the type", "too large for float16", "pickled and shared"])
def test_unusual_checkpoint_keeps_its_weights(tmp_path, kind):
    import torch
    from transformers import AutoModelForCausalLM

    from triton_tally.engines.openvino import checkpoint

    model = save_checkpoint(tmp_path, "llama")
    if kind == "config.json understates the type":
        model.config.dtype = torch.bfloat16
        model.config.save_pretrained(tmp_path)
    elif kind == "too large for float16":
        model.lm_head.weight.data[-1, 0] = 1e5
        model.bfloat16().save_pretrained(tmp_path)
    else:
        weights = model.bfloat16().state_dict()
        torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    loaded = checkpoint.load(tmp_path, model.config, trust_remote_code=False)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for name in ("lm_head", "model.embed_tokens", "model.layers.0.mlp.up_proj"):
        torch.testing.assert_close(*(m.get_submodule(name).weight for m in (loaded, expected)), atol=3e-8, rtol=0)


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
