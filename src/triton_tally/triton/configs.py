"""Each model's config.pbtxt, from the tensor declarations."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from triton_tally.protocol.tensors import (
    CHUNK,
    EMBEDDING_INPUTS,
    EMBEDDING_OUTPUTS,
    INPUT_ID,
    INPUT_TOKEN_LEN,
    INPUTS,
    JOB,
    LEGACY_INPUTS,
    OUTPUTS,
    SYNC_INPUTS,
    Tensor,
)

# Every request holds one prompt. A larger batch is let through so that preprocessing can refuse it by name.
_BATCH = 64
_ENGINE_INPUTS = {"input_ids": INPUT_ID, "input_lengths": INPUT_TOKEN_LEN, JOB.name: JOB}


def model_configs() -> dict[str, str]:
    first_inputs = _on_step([*INPUTS.values(), *LEGACY_INPUTS.values()])
    engine_inputs = [replace(tensor, name=name) for name, tensor in _ENGINE_INPUTS.items()]
    configs = {
        "preprocessing": _python(_BATCH, first_inputs, _ENGINE_INPUTS.values(), optional=True),
        "tensorrt_llm": [*_python(_BATCH, engine_inputs, [CHUNK]), "model_transaction_policy { decoupled: true }"],
        "postprocessing": [
            "# One instance and no dynamic_batching: more would reorder a stream, and batching hides cancellation.",
            *_python(_BATCH, [CHUNK], _on_step(OUTPUTS.values())),
        ],
        "ensemble": _ensemble(INPUTS),
        "ensemble_legacy": _ensemble(INPUTS | LEGACY_INPUTS),
        "ensemble_sync": _python(0, SYNC_INPUTS.values(), OUTPUTS.values(), optional=True),
        "embeddings": _python(0, EMBEDDING_INPUTS.values(), EMBEDDING_OUTPUTS.values(), optional=True),
    }
    header = "# Written by `make generated` from triton_tally/protocol/tensors.py."
    return {name: "\n".join([header, f'name: "{name}"', *lines, ""]) for name, lines in configs.items()}


def _python(batch: int, inputs: Iterable[Tensor], outputs: Iterable[Tensor], optional: bool = False) -> list[str]:
    return [
        'backend: "python"',
        f"max_batch_size: {batch}",
        *_tensors("input", inputs, optional),
        *_tensors("output", outputs),
        "instance_group { count: 1 kind: KIND_CPU }",
    ]


def _ensemble(inputs: Mapping[str, Tensor]) -> list[str]:
    between = {tensor.name: f"_{tensor.name}" for tensor in (*_ENGINE_INPUTS.values(), CHUNK)}
    chunk = {CHUNK.name: between.pop(CHUNK.name)}
    return [
        'platform: "ensemble"',
        f"max_batch_size: {_BATCH}",
        *_tensors("input", [replace(tensor, name=name) for name, tensor in inputs.items()], optional=True),
        *_tensors("output", OUTPUTS.values()),
        "ensemble_scheduling {",
        *_step("preprocessing", {tensor.step_name: name for name, tensor in inputs.items()}, between),
        *_step("tensorrt_llm", {name: between[tensor.name] for name, tensor in _ENGINE_INPUTS.items()}, chunk),
        *_step("postprocessing", chunk, {tensor.step_name: name for name, tensor in OUTPUTS.items()}),
        "}",
    ]


def _step(model: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> list[str]:
    maps = [
        f'    {side}_map {{ key: "{key}" value: "{value}" }}'
        for side, names in (("input", inputs), ("output", outputs))
        for key, value in names.items()
    ]
    return ["  step {", f'    model_name: "{model}"', "    model_version: -1", *maps, "  }"]


def _on_step(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [replace(tensor, name=tensor.step_name) for tensor in tensors]


def _tensors(side: str, tensors: Iterable[Tensor], optional: bool = False) -> list[str]:
    lines = []
    for tensor in tensors:
        dtype = "STRING" if tensor.dtype == "BYTES" else tensor.dtype
        dims = [size if isinstance(size, int) else -1 for size in tensor.shape]
        extra = " optional: true" if optional else ""
        lines.append(f'{side} {{ name: "{tensor.name}" data_type: TYPE_{dtype} dims: {dims}{extra} }}')
    return lines
