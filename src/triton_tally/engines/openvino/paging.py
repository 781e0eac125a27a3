"""Putting paged attention into an exported model as it is loaded.

The model file holds plain attention over one token, because OpenVINO cannot read a paged node from a file.
"""

import msgspec
import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op import _PagedAttentionExtension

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
_TABLES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")


class Layer(msgspec.Struct, frozen=True):
    """What an attention layer asked for."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # 0 sees the whole context


def add_paged_attention(model: ov.Model, layers: list[Layer]) -> None:
    tables = [add_input(model, name, [-1], ov.Type.i32) for name in _TABLES]
    longest = add_input(model, "max_context_len", [], ov.Type.i32)
    plain = [node for node in model.get_ordered_ops() if node.get_type_name() == "ScaledDotProductAttention"]
    for number, (node, layer) in enumerate(zip(plain, layers, strict=True)):
        caches = [add_input(model, f"{side}_cache.{number}", [-1] * 4, ov.Type.dynamic) for side in "kv"]
        node.output(0).replace(_paged(node, layer, [*caches, *tables], longest))
    model.validate_nodes_and_infer_types()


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


def add_input(model: ov.Model, name: str, shape: list[int], kind: ov.Type) -> ov.Output:
    parameter = ops.parameter(ov.PartialShape(shape), kind, name=name)
    parameter.output(0).get_tensor().set_names({name})
    model.add_parameters([parameter])
    return parameter.output(0)
