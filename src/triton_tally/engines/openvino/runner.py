"""One forward pass over the tokens of many requests, against the paged KV cache."""

import mmap
from collections.abc import Sequence
from itertools import accumulate, chain
from math import prod
from pathlib import Path

import msgspec
import numpy as np
import openvino as ov

from triton_tally.engines.openvino.paging import Layer, add_paged_attention
from triton_tally.engines.paged.step import SequenceSlice, blocks_for

MODEL_FILE = "model.xml"
WEIGHTS_FILE = "model.bin"
LAYERS_FILE = "attention.json"

# The defaults depend on the CPU, and each costs more than the 1e-3 that logprobs may be off by.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
# Triton's processes share the cores, and a pinned thread could not move away from them.
_THREADS = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}


class Runner:
    def __init__(self, folder: Path, cache_bytes: int, min_tokens: int) -> None:
        """The cache takes `cache_bytes`, or what `min_tokens` need if that is more."""
        with (folder / WEIGHTS_FILE).open("rb") as file:
            self._weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        compiled = _compile(folder, self._weights)
        self._request = compiled.create_infer_request()
        ports = [port for port in compiled.inputs if "_cache." in port.any_name]
        shapes = [[size.get_length() for size in list(port.partial_shape)[1:]] for port in ports]
        block_bytes = sum(map(prod, shapes)) * np.dtype(np.float32).itemsize
        self.block_count = max(cache_bytes // block_bytes, blocks_for(min_tokens))
        # Zeroed pages take no memory until a block is first used.
        self._caches = [np.zeros((self.block_count, *shape), np.float32) for shape in shapes]
        for port, cache in zip(ports, self._caches, strict=True):
            self._request.set_tensor(port, ov.Tensor(cache, shared_memory=True))

    def warm_up(self) -> None:
        """Have the kernels make their own copies of the weights, and take the file's out of memory."""
        for tokens in (1, 8):  # from 5 tokens on, other kernels with another layout take over
            self.run([SequenceSlice([0], 0, [0], 1)] * tokens)
        self._weights.madvise(mmap.MADV_DONTNEED)

    def run(self, slices: Sequence[SequenceSlice]) -> np.ndarray:
        """The logits of each slice's rows, one after another. The next run overwrites them."""
        ends = list(accumulate(len(part.ids) for part in slices))
        lengths = [part.start + len(part.ids) for part in slices]
        tables = [part.blocks[: blocks_for(length)] for part, length in zip(slices, lengths, strict=True)]
        rows = [row for part, end in zip(slices, ends, strict=True) for row in range(end - part.rows, end)]
        positions = (range(part.start, part.start + len(part.ids)) for part in slices)
        self._feed("input_ids", list(chain.from_iterable(part.ids for part in slices)), np.int64)
        self._feed("position_ids", list(chain.from_iterable(positions)), np.int64)
        self._feed("rows", rows or [0], np.int64)
        self._feed("past_lens", [part.start for part in slices], np.int32)
        self._feed("subsequence_begins", [0, *ends], np.int32)
        self._feed("block_indices", list(chain.from_iterable(tables)), np.int32)
        self._feed("block_indices_begins", [0, *accumulate(map(len, tables))], np.int32)
        self._feed("max_context_len", max(lengths), np.int32)
        # Unlike `infer`, this pair does not copy the logits.
        self._request.start_async()
        self._request.wait()
        return self._request.get_output_tensor().data[: len(rows)]

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[target] = cache[source]

    def _feed(self, name: str, values: list[int] | int, kind: type) -> None:
        self._request.set_tensor(name, ov.Tensor(np.array(values, kind)))


def _compile(folder: Path, weights: mmap.mmap) -> ov.CompiledModel:
    core = ov.Core()
    shared = ov.Tensor(np.frombuffer(weights, np.uint8), shared_memory=True)
    model = core.read_model((folder / MODEL_FILE).read_bytes(), shared)
    add_paged_attention(model, msgspec.json.decode((folder / LAYERS_FILE).read_bytes(), type=list[Layer]))
    return core.compile_model(model, "CPU", _EXACT | _THREADS)
