"""A peer's process: `peer.py KIND MODEL`, or `peer.py write-genai MODEL FOLDER` to convert the model.

It answers each line of JSON with one: ["generate", prompts, tokens] with the tokens per second, and for llama.cpp
["score", ids] with their logprobs. It imports nothing of Tally's, because it runs in the peer's environment.
"""

import json
import os
import sys
import time
from collections.abc import Callable

Generate = Callable[[list[list[int]], int], int]


def with_transformers(name: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def generate(prompts: list[list[int]], tokens: int) -> int:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)
        return out.numel() - ids.numel()

    return generate


def with_genai(folder: str) -> Generate:
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}  # as Tally runs
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", exact)

    def generate(prompts: list[list[int]], tokens: int) -> int:
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        results = pipeline.generate([openvino.Tensor(np.array([p])) for p in prompts], [config] * len(prompts))
        return sum(len(result.m_generation_ids[0]) for result in results)

    return generate


def export(name: str, folder: str) -> None:
    """The stateful model that openvino-genai reads, with fp16 weights like Tally's."""
    import openvino
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.exporters.exporter_openvino import OpenVINOConfig, OpenVINOExporter

    model, ids = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.ones((2, 5), dtype=torch.long))
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    made = OpenVINOExporter().export_for_generation(
        model, example, OpenVINOConfig(dynamic=True), multi_token_decode=True
    )
    openvino.save_model(made.components["decode"].program, f"{folder}/openvino_model.xml", compress_to_fp16=True)
    model.config.save_pretrained(folder)


def timed(generate: Generate) -> Callable[[list[list[int]], int], float]:
    def rate(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        return generate(prompts, tokens) / (time.perf_counter() - start)

    return rate


def commands_of(kind: str, model: str) -> dict[str, Callable[..., object]]:
    if kind == "llama.cpp":
        from llama_cpp_peer import LlamaCpp

        peer = LlamaCpp(model)
        return {"generate": timed(peer.generate), "score": peer.score}
    return {"generate": timed({"transformers": with_transformers, "genai": with_genai}[kind](model))}


def main(kind: str, *arguments: str) -> None:
    os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if kind == "write-genai":
        export(*arguments)
    else:
        commands = commands_of(kind, *arguments)
        print("ready", flush=True)
        for command, *given in map(json.loads, sys.stdin):
            print(json.dumps(commands[command](*given)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
