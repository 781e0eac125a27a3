"""Making the weights quicker to read, which is all that a step of few tokens waits for."""

from collections import defaultdict

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from openvino._offline_transformations import compress_model_transformation

# What float16 may round off: half of its smallest step. Only bfloat16 weights near zero lose that much.
_ROUNDING = 2.0**-25


def join_projections(graph: ov.Model) -> None:
    """Multiply by a layer's query, key and value weights at once. Apart, the last two get only one thread."""
    readers = defaultdict(list)
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MatMul" and (matrix := _linear_weight(node)) is not None:
            readers[node.input_value(0)].append((node, matrix))
    for source, group in readers.items():
        if len(group) == 3:
            nodes, matrices = zip(*group, strict=True)
            joined = ops.matmul(source, np.concatenate(matrices), transpose_a=False, transpose_b=True)
            parts = ops.variadic_split(joined, -1, np.array([len(matrix) for matrix in matrices]))
            for node, part in zip(nodes, parts.outputs(), strict=True):
                node.output(0).replace(part)


def compress(graph: ov.Model) -> str:
    """Turn the matrices that fit into float16, and say what most weights now are.

    All else stays float32. Rounded rotary frequencies alone would put logprobs off by 0.02 at 2,000 tokens.
    """
    constants = [node for node in graph.get_ops() if _is_float_constant(node)]
    exact = [node for node in constants if not _is_half_matrix(node.data)]
    if len(exact) < len(constants):
        # Only this pass can mark a weight to stay float16 in memory, and it takes every constant.
        uses = [(use, node.output(0)) for node in exact for use in node.output(0).get_target_inputs()]
        compress_model_transformation(graph)
        for use, original in uses:
            use.replace_source_output(original)
    return "float32" if 2 * _size(exact) > _size(constants) else "float16"


def _linear_weight(product: ov.Node) -> np.ndarray | None:
    """The matrix of a product that a `torch.nn.Linear` became."""
    node = product.input_value(1).get_node()
    while node.get_type_name() == "Convert":
        node = node.input_value(0).get_node()
    is_linear = product.get_attributes() == {"transpose_a": False, "transpose_b": True}
    return node.data if is_linear and _is_float_constant(node) and node.data.ndim == 2 else None


def _is_float_constant(node: ov.Node) -> bool:
    return node.get_type_name() == "Constant" and node.get_element_type() in (ov.Type.f32, ov.Type.f64)


def _is_half_matrix(values: np.ndarray) -> bool:
    if values.ndim < 2 or not values.size:
        return False
    matrix = torch.from_numpy(values)  # NumPy is ten times slower at float16
    return all(float((rows.half() - rows).abs().max()) <= _ROUNDING for rows in matrix.split(1024))


def _size(constants: list[ov.Node]) -> int:
    return sum(node.data.size for node in constants)
