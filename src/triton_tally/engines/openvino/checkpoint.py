"""Loading a checkpoint so that it computes in float32 without being held in float32.

The matrices stay in 16 bits, mapped from the checkpoint's files. A torch parametrization upcasts each one for the
moment in which its module uses it. The tracer records that upcast too, so the graph gets the 16-bit matrices.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import load_state_dict

from triton_tally.heap import trim_heap
from triton_tally.protocol.errors import TallyError

# Half of float16's smallest step. Only bfloat16 weights near zero lose that much.
_FLOAT16_ROUNDING = 2.0**-25
_CHUNK_VALUES = 1 << 17  # few enough to stay in the CPU's cache


def load(folder: Path, trust_remote_code: bool) -> Any:
    """The model, with float16 for each matrix that fits in it. All else is float32.

    That includes what the model computes as it is constructed: rotary frequencies in 16 bits would put logprobs off
    by 0.02 at 2,000 tokens.
    """
    stored = _matrix_type(folder)

    def as_stored(_module: Any, _name: str, parameter: Any) -> Any:
        """transformers loads a weight in the type of the empty parameter that it replaces."""
        if parameter is not None and parameter.is_meta and parameter.dtype == torch.float32 and parameter.ndim >= 2:
            parameter.data = parameter.data.to(stored)

    with register_module_parameter_registration_hook(as_stored):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # the one that honours every feature, as a reference must
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise TallyError(f"The checkpoint lacks weights that a language model needs, such as {min(missing)}.")
    model.eval().requires_grad_(False)
    for matrix, users in _matrices(model).items():
        matrix.data = _as_float16(matrix) if _fits_float16(matrix) else matrix.float()
        for module, name in users:
            register_parametrization(module, name, _Upcast(), unsafe=True)
    return model


def main_type(model: Any) -> str:
    """The name of the type that most weights have."""
    counts: dict[torch.dtype, int] = defaultdict(int)
    for parameter in model.parameters():
        counts[parameter.dtype] += parameter.numel()
    return str(max(counts, key=counts.__getitem__)).removeprefix("torch.")


def chunks(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of a few rows each, so that working on a matrix takes no second one of its size."""
    return matrix.split(max(1, _CHUNK_VALUES // matrix[0].numel()))


class _Upcast(torch.nn.Module):
    def forward(self, matrix: torch.Tensor) -> torch.Tensor:
        trim_heap()
        return matrix.float()


def _is_matrix(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.ndim >= 2 and tensor.numel() > 0


def _matrix_type(folder: Path) -> torch.dtype:
    """A type that holds every matrix of the checkpoint exactly. config.json can be wrong about it."""
    types = {tensor.dtype for tensor in _empty_tensors(folder) if _is_matrix(tensor)}
    return types.pop() if types in ({torch.float16}, {torch.bfloat16}) else torch.float32


def _empty_tensors(folder: Path) -> Iterator[torch.Tensor]:
    for file in list(folder.glob("model*.safetensors")) or folder.glob("pytorch_model*.bin"):
        yield from load_state_dict(file, map_location="meta").values()


def _matrices(model: Any) -> dict[torch.Tensor, list[tuple[Any, str]]]:
    """Each matrix, with the modules that have it and its name there. Tied embeddings are in two.

    Parameters that share their memory, as in some pickled checkpoints, are tied here. Each is overwritten only once.
    """
    users = defaultdict(list)
    by_address: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if _is_matrix(parameter):
                matrix = by_address.setdefault((parameter.data_ptr(), parameter.shape), parameter)
                setattr(module, name, matrix)
                users[matrix].append((module, name))
    return users


def _fits_float16(matrix: torch.Tensor) -> bool:
    errors = ((rows.half().float() - rows.float()).abs().max() for rows in chunks(matrix))
    return all(float(error) <= _FLOAT16_ROUNDING for error in errors)


def _as_float16(matrix: torch.Tensor) -> torch.Tensor:
    """bfloat16 is overwritten where it lies. The mapping is private, so the checkpoint's file does not change."""
    if matrix.dtype != torch.bfloat16:
        return matrix.half()
    for rows in chunks(matrix):
        rows.view(torch.float16).copy_(rows.half())
    return matrix.view(torch.float16)
