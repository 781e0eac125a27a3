"""Finding the transformers model's linear modules in an exported graph, by their names."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import openvino as ov

# The tracer names a node after the module that it ran in. `model` is the export's wrapper around the real one.
_NODE_NAME = re.compile(r"__module\.model\.([^/]+)/.*")
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")


class Projection(NamedTuple):
    """A linear module's product with its weights. Any bias is added later."""

    source: ov.Output
    result: ov.Output
    inputs: int
    outputs: int


def find_projections(graph: ov.Model) -> dict[str, Projection]:
    found = {}
    for node in graph.get_ordered_ops():
        if not (name := _NODE_NAME.fullmatch(node.get_friendly_name())):
            continue
        if _multiplies_by_matrix(node):
            found[name[1]] = _projection(node, node.output(0))
        elif node.get_type_name() == "ScaledDotProductAttention":
            found |= {f"{name[1]}.{module}": projection for module, projection in _joined_projections(node)}
    return found


def _joined_projections(attention: ov.Node) -> Iterator[tuple[str, Projection]]:
    """`weights.join_projections` drops three modules' names. Each is known by the input of attention that it feeds."""
    for position, module in enumerate(_ATTENTION_INPUTS):
        if (part := _joined_part(attention.input_value(position))) is not None:
            yield module, _projection(part.get_node().input_value(0).get_node(), part)


def _joined_part(value: ov.Output) -> ov.Output | None:
    """The part of a joined product that `value` is computed from, through any bias, norm and rotation."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        node = value.get_node()
        kind = node.get_type_name()
        if kind == "VariadicSplit" and not _NODE_NAME.fullmatch(node.get_friendly_name()):
            return value if _multiplies_by_matrix(node.input_value(0).get_node()) else None
        if kind not in ("MatMul", "ShapeOf") and node.get_name() not in seen:
            seen.add(node.get_name())
            pending += node.input_values()
    return None


def _multiplies_by_matrix(node: ov.Node) -> bool:
    if node.get_type_name() != "MatMul":
        return False
    shape = node.get_input_partial_shape(1)
    return shape.is_static and len(shape) == 2


def _projection(product: ov.Node, result: ov.Output) -> Projection:
    # `torch.nn.Linear` keeps its matrix as [outputs, inputs], and GPT-2's Conv1D the other way round.
    inputs = product.input_value(1).get_shape()[1 if product.get_attributes()["transpose_b"] else 0]
    return Projection(product.input_value(0), result, inputs, result.get_partial_shape()[-1].get_length())
