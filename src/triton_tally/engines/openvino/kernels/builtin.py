"""OpenVINO's own kernels, which need no compiler and run on any CPU."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op import _PagedAttentionExtension

from triton_tally.adapters.peft import Adapter
from triton_tally.engines.openvino.kernels.base import Compiled, Kernels, new_request
from triton_tally.engines.openvino.lora import add_adapters
from triton_tally.engines.openvino.paging import LONGEST_INPUT, Layer, add_attention_inputs, add_input, attention_nodes
from triton_tally.engines.paged.blocks import BLOCK_SIZE

_ZERO, _NO_INTS, _NO_FLOATS = np.zeros((), np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32)
# The node's last inputs belong to features that an empty or zero constant turns off.
_UNUSED = (
    _NO_INTS,  # score aggregation
    *(_NO_INTS, _NO_INTS, _NO_FLOATS),  # cache rotation
    *(_NO_FLOATS, _ZERO, _ZERO),  # XAttention
    np.zeros((0, 0, 0, 0), np.float32),  # sinks
    *(_ZERO, _NO_INTS, _NO_INTS, _NO_INTS),  # adaptive eviction
    *(_NO_INTS, np.zeros(0, np.uint8), _NO_INTS),  # token types, query-to-query bias
)


class BuiltinKernels(Kernels):
    cheap_tokens = 4

    @property
    def block_bytes(self) -> int:
        values = sum(2 * layer.kv_heads * layer.head_size * BLOCK_SIZE for layer in self._layers)
        return values * np.dtype(np.float32).itemsize

    def start(self, block_count: int) -> None:
        self._block_count = block_count
        self._caches: list[np.ndarray] = []  # only a compiled graph tells their layout

    def compile(self, graph: ov.Model, adapters: Sequence[Adapter]) -> Compiled:
        if adapters:
            add_adapters(graph, adapters)
        self._replace_attention(graph)
        request = new_request(graph)
        ports = [port for port in request.get_compiled_model().inputs if "_cache." in port.any_name]
        shapes = [[size.get_length() for size in list(port.partial_shape)[1:]] for port in ports]
        # Zeroed pages take no memory until a block is first used.
        self._caches = self._caches or [np.zeros((self._block_count, *shape), np.float32) for shape in shapes]
        for port, cache in zip(ports, self._caches, strict=True):
            request.set_tensor(port.any_name, ov.Tensor(cache, shared_memory=True))
        return Compiled(request)

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[target] = cache[source]

    def _replace_attention(self, graph: ov.Model) -> None:
        tables = add_attention_inputs(graph)
        for number, (node, layer) in enumerate(zip(attention_nodes(graph), self._layers, strict=True)):
            caches = [add_input(graph, f"{side}_cache.{number}", [-1] * 4, ov.Type.dynamic) for side in "kv"]
            node.output(0).replace(_paged(node, layer, [*caches, *tables], graph.input(LONGEST_INPUT)))
        graph.validate_nodes_and_infer_types()


def _paged(plain: ov.Node, layer: Layer, cache: list[ov.Output], longest: ov.Output) -> ov.Output:
    heads = layer.heads, layer.kv_heads, layer.kv_heads
    flat = [_reshape(plain.input_value(i), -1, count * layer.head_size) for i, count in enumerate(heads)]
    scale, window, alibi_slopes = np.float32(layer.scale), np.int32(layer.window), _NO_FLOATS
    node = _PagedAttentionExtension(
        [*flat, *cache, *map(_constant, (scale, window, alibi_slopes)), longest, *map(_constant, _UNUSED)]
    )
    for side in "kv":
        node.get_rt_info()[f"num_{side}_heads"] = layer.kv_heads
        node.get_rt_info()[f"{side}_head_size"] = layer.head_size
    return _reshape(node.output(0), -1, layer.kv_heads, layer.heads // layer.kv_heads, layer.head_size)


def _constant(value: object) -> ov.Output:
    return ops.constant(np.asarray(value)).output(0)


def _reshape(value: ov.Output, *shape: int) -> ov.Output:
    return ops.reshape(value, np.array(shape), special_zero=False).output(0)
