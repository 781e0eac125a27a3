"""One forward pass over the tokens of many requests, against the paged KV cache."""

import mmap
from collections.abc import Sequence
from itertools import accumulate, chain
from math import prod
from pathlib import Path

import msgspec
import numpy as np
import openvino as ov

from triton_tally.adapters.peft import Adapter
from triton_tally.engines.openvino.lora import ADAPTER_INPUT, adapter_numbers, add_adapters
from triton_tally.engines.openvino.paging import Layer, add_paged_attention
from triton_tally.engines.paged.step import SequenceSlice, blocks_for

MODEL_FILE = "model.xml"
WEIGHTS_FILE = "model.bin"
LAYERS_FILE = "attention.json"

# The defaults depend on the CPU, and each costs more than the 1e-3 that logprobs may be off by.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
# Triton's processes share the cores, and a pinned thread could not move away from them.
_THREADS = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
# Each new number of tokens in a step compiles kernels, about 1 MB for SmolLM2. By default some 5,000 of them are kept.
_KERNEL_CACHE = {"CPU_RUNTIME_CACHE_CAPACITY": 128}


class Runner:
    """With adapters the model is compiled twice, over one cache. Their nodes cost time even with nothing to add, so
    a step of base requests runs the graph without them. The price is memory: each graph's kernels copy the weights.
    """

    shortest_slice = 1
    """A slice with fewer new tokens has to begin with earlier ones, as far as there are any."""
    _base_graph = True  # whether there is that second graph

    def __init__(self, folder: Path, cache_bytes: int, min_tokens: int, adapters: Sequence[Adapter] = ()) -> None:
        """The cache takes `cache_bytes`, or what `min_tokens` need if that is more."""
        with (folder / WEIGHTS_FILE).open("rb") as file:
            self._weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._adapter_numbers = adapter_numbers(adapters)
        self._adapted = _compile(folder, self._weights, adapters).create_infer_request() if adapters else None
        if self._adapted and not self._base_graph:
            self._base = self._adapted
        else:
            self._base = _compile(folder, self._weights).create_infer_request()
        ports = [port for port in self._base.get_compiled_model().inputs if "_cache." in port.any_name]
        shapes = [[size.get_length() for size in list(port.partial_shape)[1:]] for port in ports]
        block_bytes = sum(map(prod, shapes)) * np.dtype(np.float32).itemsize
        self.block_count = max(cache_bytes // block_bytes, blocks_for(min_tokens))
        # Zeroed pages take no memory until a block is first used.
        self._caches = [np.zeros((self.block_count, *shape), np.float32) for shape in shapes]
        for request in filter(None, (self._base, self._adapted)):
            for port, cache in zip(ports, self._caches, strict=True):
                request.set_tensor(port.any_name, ov.Tensor(cache, shared_memory=True))

    def warm_up(self) -> None:
        """Have the kernels make their own copies of the weights, and take the file's out of memory."""
        for adapter in list(self._adapter_numbers)[:2]:  # the base model and any one adapter run both graphs
            for tokens in (1, 8):  # from 5 tokens on, other kernels with another layout take over
                self.run([SequenceSlice([0], 0, [0], 1, adapter)] * tokens)
        self._weights.madvise(mmap.MADV_DONTNEED)

    def run(self, slices: Sequence[SequenceSlice]) -> np.ndarray:
        """The logits of each slice's rows, one after another. The next run overwrites them."""
        request = self._adapted if self._adapted and any(part.adapter for part in slices) else self._base
        inputs = _inputs(slices)
        if request is self._adapted:
            numbers = [self._adapter_numbers[part.adapter] for part in slices for _ in part.ids]
            inputs[ADAPTER_INPUT] = np.array(numbers, np.int32)
        for name, values in inputs.items():
            request.set_tensor(name, ov.Tensor(values))
        # Unlike `infer`, this pair does not copy the logits.
        request.start_async()
        request.wait()
        return request.get_output_tensor().data[: sum(part.rows for part in slices)]

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[target] = cache[source]


def _inputs(slices: Sequence[SequenceSlice]) -> dict[str, np.ndarray]:
    ends = list(accumulate(len(part.ids) for part in slices))
    lengths = [part.start + len(part.ids) for part in slices]
    tables = [part.blocks[: blocks_for(length)] for part, length in zip(slices, lengths, strict=True)]
    rows = [row for part, end in zip(slices, ends, strict=True) for row in range(end - part.rows, end)]
    positions = (range(part.start, part.start + len(part.ids)) for part in slices)
    return {
        "input_ids": np.array(list(chain.from_iterable(part.ids for part in slices)), np.int64),
        "position_ids": np.array(list(chain.from_iterable(positions)), np.int64),
        "rows": np.array(rows or [0], np.int64),
        "past_lens": np.array([part.start for part in slices], np.int32),
        "subsequence_begins": np.array([0, *ends], np.int32),
        "block_indices": np.array(list(chain.from_iterable(tables)), np.int32),
        "block_indices_begins": np.array([0, *accumulate(map(len, tables))], np.int32),
        "max_context_len": np.array(max(lengths), np.int32),
    }


def _compile(folder: Path, weights: mmap.mmap, adapters: Sequence[Adapter] = ()) -> ov.CompiledModel:
    core = ov.Core()
    shared = ov.Tensor(np.frombuffer(weights, np.uint8), shared_memory=True)
    model = core.read_model((folder / MODEL_FILE).read_bytes(), shared)
    if adapters:
        add_adapters(model, adapters)
    add_paged_attention(model, msgspec.json.decode((folder / LAYERS_FILE).read_bytes(), type=list[Layer]))
    return core.compile_model(model, "CPU", _EXACT | _THREADS | _KERNEL_CACHE)
