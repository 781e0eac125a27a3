"""A quantized checkpoint goes to TensorRT-LLM only in a format that it reads."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.trtllm.support import TORCH_NEW, TRT, build, installed
from triton_tally.runtime.errors import TallyError


def compressed(kind):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": kind, "num_bits": 8}}}}


def copy_with(model, tmp_path, **changes):
    config = shutil.copytree(model, tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return config.parent


@pytest.mark.parametrize("variant", [TRT, TORCH_NEW])
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": compressed("int")}, "compressed-tensors INT"),
        ({"quantization": {"bits": 4}}, "MLX"),
    ],
)
def test_another_format_is_refused_by_name(byte_model, tmp_path, variant, changes, name):
    with installed(variant), pytest.raises(TallyError, match=f"in the {name} format, which the trtllm engine"):
        build(copy_with(byte_model, tmp_path, **changes), tmp_path / "e")


@pytest.mark.parametrize(
    ("stated", "precision"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "FP8"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_method": "mxfp4"}, "MXFP4"),
        (compressed("float"), "COMPRESSED-TENSORS"),
    ],
)
def test_a_format_that_it_reads_is_staged(byte_model, tmp_path, stated, precision):
    with installed(TORCH_NEW):
        directory = build(copy_with(byte_model, tmp_path, quantization_config=stated), tmp_path / "e")
    assert directory.manifest.precision == precision


def test_scales_that_no_config_names_are_refused(byte_model, tmp_path):
    source = copy_with(byte_model, tmp_path)
    save_file({"lm_head.weight_scale": np.ones(1, np.float32)}, source / "model-2.safetensors")
    with installed(TORCH_NEW), pytest.raises(TallyError, match=r"lm_head\.weight_scale of a quantized format"):
        build(source, tmp_path / "e")
