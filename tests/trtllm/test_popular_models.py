"""The arguments that today's most used open models get. Each config has only what decides them, and no weights."""

import json
import shutil

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.trtllm.support import PROMPT, TORCH, build, installed
from triton_tally.engines.trtllm import request as request_module
from triton_tally.engines.trtllm.details import Details
from triton_tally.engines.trtllm.library import Library
from triton_tally.engines.trtllm.options import llm_arguments
from triton_tally.protocol.engine import EngineRequest
from triton_tally.settings import Settings

K = 1024
BF16 = {"torch_dtype": "bfloat16"}


def config(architecture, model_type, context, **more):
    return {"architectures": [architecture], "model_type": model_type, "max_position_embeddings": context} | more


def with_vision(architecture, model_type, context):
    text = {"model_type": f"{model_type}_text", "max_position_embeddings": context, "vocab_size": 260}
    return {"architectures": [architecture], "model_type": model_type, "text_config": text, "vision_config": {}} | BF16


def yarn(factor, original):
    return {"rope_scaling": {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}}


LLAMA_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = BF16 | {"rope_scaling": LLAMA_ROPE | {"original_max_position_embeddings": 8 * K}}
GPT_OSS = yarn(32.0, 4 * K) | {"quantization_config": {"quant_method": "mxfp4"}, "sliding_window": 128}  # no dtype
DEEPSEEK = BF16 | yarn(40.0, 4 * K) | {"quantization_config": {"quant_method": "fp8"}, "kv_lora_rank": 512}
QWEN_NEXT = BF16 | {"linear_conv_kernel_dim": 4, "full_attention_interval": 4}
NEMOTRON = BF16 | {"hybrid_override_pattern": "M-M*", "num_hidden_layers": 4, "mamba_num_heads": 128}

# The config, and then the precision, the context and whether it is a hybrid.
MODELS = {
    "Llama 3.1": (config("LlamaForCausalLM", "llama", 128 * K, **LLAMA), "bfloat16", 128 * K, False),
    "Llama 2": (config("LlamaForCausalLM", "llama", 4 * K, torch_dtype="float16"), "float16", 4 * K, False),
    "Llama 4": (with_vision("Llama4ForConditionalGeneration", "llama4", 1024 * K), "bfloat16", 1024 * K, False),
    "Qwen2.5": (config("Qwen2ForCausalLM", "qwen2", 32 * K, **BF16), "bfloat16", 32 * K, False),
    "Qwen3": (config("Qwen3ForCausalLM", "qwen3", 40 * K, **BF16), "bfloat16", 40 * K, False),
    "Qwen3 MoE": (config("Qwen3MoeForCausalLM", "qwen3_moe", 256 * K, dtype="bfloat16"), "bfloat16", 256 * K, False),
    "Qwen3-Next": (config("Qwen3NextForCausalLM", "qwen3_next", 256 * K, **QWEN_NEXT), "bfloat16", 256 * K, True),
    "gpt-oss": (config("GptOssForCausalLM", "gpt_oss", 128 * K, **GPT_OSS), "MXFP4", 128 * K, False),
    "DeepSeek-V3": (config("DeepseekV3ForCausalLM", "deepseek_v3", 160 * K, **DEEPSEEK), "FP8", 160 * K, False),
    "Gemma 3": (with_vision("Gemma3ForConditionalGeneration", "gemma3", 128 * K), "bfloat16", 128 * K, False),
    "Mistral": (config("MistralForCausalLM", "mistral", 32 * K, **BF16), "bfloat16", 32 * K, False),
    "Phi-4": (config("Phi3ForCausalLM", "phi3", 16 * K, pad_token_id=0, **BF16), "bfloat16", 16 * K, False),
    "GLM-4.5": (config("Glm4MoeForCausalLM", "glm4_moe", 128 * K, **BF16), "bfloat16", 128 * K, False),
    "Nemotron-H": (config("NemotronHForCausalLM", "nemotron_h", 128 * K, **NEMOTRON), "bfloat16", 128 * K, True),
}


@pytest.fixture
def library():
    with installed(TORCH):
        yield Library()


@pytest.mark.parametrize("name", MODELS)
def test_the_library_accepts_what_the_model_gets(library, byte_model, tmp_path, name):
    from transformers import CONFIG_MAPPING

    stated, precision, context, hybrid = MODELS[name]
    if stated["model_type"] not in CONFIG_MAPPING:
        pytest.skip("with this transformers, the model needs its own code")
    source = shutil.copytree(byte_model, tmp_path / "model")
    (source / "config.json").write_text(json.dumps(stated | {"vocab_size": 260}))
    save_file({"weight": np.zeros(1)}, source / "model.safetensors")

    directory = build(source, tmp_path / "engine")
    details = msgspec.convert(directory.manifest.details, Details)
    llm = library.llm_class("pytorch")(**llm_arguments(directory, Settings(), library, details, {}, "batch"))
    llm.shutdown()

    given = llm.args
    assert directory.manifest.precision == precision
    assert llm._setup.dtype == ("float16" if precision == "float16" else "bfloat16")
    assert given.max_seq_len == given.max_input_len == context
    assert given.kv_cache_config.enable_block_reuse != hybrid
    assert given.max_batch_size == given.cuda_graph_config.max_batch_size == (64 if hybrid else 256)
    assert given.enable_chunked_prefill and not given.disable_overlap_scheduler


def test_without_a_prefix_cache_a_long_generation_takes_few_calls(start, monkeypatch):
    running, prompts = start(TORCH, "attn_backend: FLASHINFER"), []  # for which the library turns the cache off
    whole = running.run(EngineRequest(PROMPT, 240)).ids
    generate = running.llm.generate_async
    monkeypatch.setattr(
        running.llm, "generate_async", lambda ids, *a, **k: prompts.append(ids) or generate(ids, *a, **k)
    )
    monkeypatch.setattr(request_module, "_CALL_TOKENS", 4)
    assert running.run(EngineRequest(PROMPT, 240)).ids == whole
    assert list(map(len, prompts)) == [7, 11, 99]
