"""Every weight of the text model is loaded and used, or the build stops."""

import json

import pytest

from tests.openvino.test_build import scored
from tests.openvino.tiny import assert_matches, build, save_checkpoint
from triton_tally.runtime.errors import TallyError

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu

MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def add_tensors(folder, tensors):
    from safetensors.torch import load_file, save_file

    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def save_fp8(folder, scale_name):
    """A Llama with a scale for each block of 32 by 32 weights, and the model that those numbers stand for."""
    import torch

    model, tensors = save_checkpoint(folder, "llama"), {}
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            blocks = weight.data.view(-1, 32, weight.shape[1] // 32, 32)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            numbers = (blocks / scales).to(torch.float8_e4m3fn)
            tensors |= {name: numbers.view(weight.shape), f"{name}_{scale_name}": scales.squeeze((1, 3))}
            weight.data = (numbers.float() * scales).view(weight.shape)
    add_tensors(folder, tensors)
    return model


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("hf_quant_config.json", MODELOPT, "ModelOpt FP8"),
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "ModelOpt NVFP4"),
        ("config.json", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ"),
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ"),
        ("config.json", {"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ("config.json", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("config.json", {"quantization_config": {"quant_method": "mxfp4"}}, "MXFP4"),
        ("config.json", {"quantization_config": {"quant_method": "exl2"}}, "EXL2"),
        ("config.json", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ("quantize_config.json", {"bits": 4}, "GPTQ"),
    ],
)
def test_quantized_checkpoint_is_refused_by_name_before_its_weights_are_read(tmp_path, file, content, name):
    save_checkpoint(tmp_path / "model", "llama")
    edit_json(tmp_path / "model" / file, **content)
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(TallyError, match=f"quantized in the {name} format.*give the unquantized model"):
        build(tmp_path / "model")


def test_fp8_checkpoint_in_transformers_format_is_dequantized(tmp_path, start, monkeypatch):
    from transformers.quantizers import quantizer_finegrained_fp8

    monkeypatch.setattr(quantizer_finegrained_fp8, "is_torch_xpu_available", lambda: True)  # as beside a GPU
    model = save_fp8(tmp_path / "model", "scale_inv")
    edit_json(tmp_path / "model" / "config.json", quantization_config=BLOCK_FP8)
    assert_matches(model, *start(build(tmp_path / "model")).run(scored(60, 0)))


@pytest.mark.parametrize(
    ("scale_name", "stated", "message"),
    [("scale", None, "FP8 format"), ("scale", BLOCK_FP8, "FP8 format"), ("scale_inv", None, "not use.*scale_inv")],
)
def test_scales_that_would_not_be_applied_stop_the_build(tmp_path, scale_name, stated, message):
    save_fp8(tmp_path / "model", scale_name)
    edit_json(tmp_path / "model" / "config.json", **{"quantization_config": stated} if stated else {})
    with pytest.raises(TallyError, match=message):
        build(tmp_path / "model")


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"num_hidden_layers": 3}, "lacks weights.*layers.2"),
        ("llama", {"num_hidden_layers": 1}, "would not use.*layers.1"),
        ("qwen2", {"model_type": "llama"}, "would not use.*k_proj.bias"),
        ("qwen3", {"model_type": "llama"}, "would not use.*k_norm.weight"),
        ("llama", {"intermediate_size": 32}, r"down_proj.weight has the shape \[64, 96\].*\[64, 32\]"),
    ],
)
def test_weights_that_do_not_fit_the_config_stop_the_build(tmp_path, model_type, changes, message):
    save_checkpoint(tmp_path / "model", model_type)
    edit_json(tmp_path / "model" / "config.json", **changes)
    with pytest.raises(TallyError, match=message):
        build(tmp_path / "model")


def test_weights_that_are_no_part_of_the_text_model_are_left_out(tmp_path, start):
    import torch

    model = save_checkpoint(tmp_path / "model", "llama", num_nextn_predict_layers=1)
    names = "vision_tower.fc.weight", "v_head.summary.weight", "mtp.fc.weight", "model.layers.2.eh_proj.weight"
    add_tensors(tmp_path / "model", {name: torch.ones(2, 2) for name in (*names, "model.layers.0.attn.masked_bias")})
    assert_matches(model, *start(build(tmp_path / "model")).run(scored(40, 0)))
