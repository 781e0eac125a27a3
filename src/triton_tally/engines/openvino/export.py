"""Turning a transformers model into an OpenVINO one.

Everything in a decoder but attention treats tokens one by one. So the model is traced on a batch of
one-token sequences, with no cache and no mask, which takes seconds. Only the paged attention that is
put in later knows which tokens belong together.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import openvino as ov
import torch
from openvino.frontend import FrontEndManager
from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder
from transformers import AttentionInterface
from transformers.utils import logging

from triton_tally.engines.openvino.paging import Layer
from triton_tally.engines.openvino.runner import LAYERS_FILE, MODEL_FILE
from triton_tally.runtime.errors import TallyError

_INPUTS = ("input_ids", "position_ids", "rows")
_UNSUPPORTED = {"softcap": "soft-capped scores", "s_aux": "sinks", "position_bias": "a position bias"}


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the tracer's warnings and transformers' progress bars. The self-check says what matters."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def export(model: Any) -> tuple[ov.Model, list[Layer]]:
    """The graph of a step, and its attention layers. `model` is of no other use afterwards."""
    attention = _OneTokenAttention()
    AttentionInterface.register("tally", attention)
    model.set_attn_implementation("tally")
    example = torch.arange(3), torch.arange(3), torch.arange(2)
    with torch.no_grad():
        traced = torch.jit.trace(_Step(model).eval(), example, check_trace=False)
    if not attention.layers:
        raise TallyError("it does not use transformers' attention interface")
    return _convert(traced), attention.layers


def save(graph: ov.Model, layers: list[Layer], folder: Path) -> None:
    ov.save_model(graph, folder / MODEL_FILE, compress_to_fp16=False)
    (folder / LAYERS_FILE).write_bytes(msgspec.json.encode(layers))


class _OneTokenAttention:
    """An attention function for transformers that notes what each layer asks for."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def __call__(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
    ) -> tuple[Any, None]:
        for name, feature in _UNSUPPORTED.items():
            if options.get(name) is not None:
                raise TallyError(f"its attention has {feature}")
        heads, kv_heads, size = int(query.shape[1]), int(key.shape[1]), int(query.shape[3])
        if int(value.shape[3]) != size:
            raise TallyError("its attention has keys and values of different sizes")
        scale = float(options.get("scaling") or size**-0.5)
        self.layers.append(Layer(heads, kv_heads, size, scale, options.get("sliding_window") or 0))
        grouped = query.reshape(-1, kv_heads, heads // kv_heads, size)
        output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value)
        return output.reshape(-1, 1, heads, size), None


class _Step(torch.nn.Module):
    """Flat tokens in, and the logits of the tokens numbered in `rows` out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, position_ids: Any, rows: Any) -> Any:
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(0, rows)):
            output = self.model(input_ids[:, None], position_ids=position_ids[:, None], use_cache=False)
        return output.logits.flatten(0, 1)


def _convert(traced: Any) -> ov.Model:
    frontend = FrontEndManager().load_by_framework("pytorch")
    decoder = TorchScriptPythonDecoder(traced, skip_freeze=True)  # named: the frontend keeps no reference
    source = frontend.load(decoder)
    for place in source.get_inputs():
        source.set_partial_shape(place, ov.PartialShape([-1]))
        source.set_element_type(place, ov.Type.i64)
    graph = frontend.convert(source)
    for port, name in zip(graph.inputs, _INPUTS, strict=True):
        port.get_tensor().set_names({name})
    return graph
