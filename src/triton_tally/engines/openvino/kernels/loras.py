"""LoRA adapters for layers that run whole, in the form that lora.hpp reads."""

from collections.abc import Mapping, Sequence

import numpy as np
import openvino as ov

from triton_tally.adapters.peft import Adapter
from triton_tally.engines.openvino.kernels import structs
from triton_tally.engines.openvino.kernels.llama import Linear
from triton_tally.engines.openvino.kernels.packing import PackedWeights

Pair = tuple[np.ndarray, np.ndarray]  # A [rank, inputs] and B [outputs, rank]


class PackedLoras:
    """One adapter's weights. It has to outlive the structs that it gives out."""

    def __init__(
        self, adapter: Adapter, linears: Sequence[Linear], names: Mapping[ov.Output, str], sizes: structs.Sizes
    ) -> None:
        """`names` has the module that computes each result."""
        weights = adapter.weights()
        by_result = {result: weights[name] for result, name in names.items() if name in weights}
        changed = (linear.results for linear in linears if by_result.keys() & linear.results)
        pairs = {results: _joined(results, by_result) for results in changed}
        self._a = PackedWeights((a for a, _ in pairs.values()), sizes.lanes)
        self._b = PackedWeights((b for _, b in pairs.values()), sizes.panel)
        self._loras = {
            results: structs.Lora(self._a.address(a), self._b.address(b), len(a)) for results, (a, b) in pairs.items()
        }

    def lora(self, linear: Linear) -> structs.Lora:
        return self._loras.get(linear.results, structs.Lora())


def _joined(results: Sequence[ov.Output], pairs: Mapping[ov.Output, Pair]) -> Pair:
    """One pair for a matrix that joins several modules: their As stacked, and their Bs along a diagonal."""
    a = np.concatenate([pairs[result][0] for result in results if result in pairs])
    widths = [result.get_partial_shape()[-1].get_length() for result in results]
    b = np.zeros((sum(widths), len(a)), np.float32)
    row = column = 0
    for result, width in zip(results, widths, strict=True):
        if result in pairs:
            own = pairs[result][1]
            b[row : row + width, column : column + own.shape[1]] = own
            column += own.shape[1]
        row += width
    return a, b
