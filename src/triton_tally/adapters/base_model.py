"""Whether an adapter was trained on the model that is served.

Neither records the base's weights, so names and shapes are all there is to go by. An engine that knows each
module's shape checks those too.
"""

import re
from pathlib import Path

from triton_tally.adapters.config import UnusableAdapter
from triton_tally.runtime.model_files import folder_at_hand, read_json

_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?(\w[\w.-]*)")
_HUB_CACHE_FOLDER = re.compile(r".*/models--(?:[^/]+--)?([^/]+)/snapshots/\w+/?")
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def check_name(trained_on: str | None, model: str) -> None:
    """Two hub ids must agree but for their owner, who may be a mirror. A folder can have any name."""
    names = _hub_name(trained_on or ""), _hub_name(model)
    if all(names) and names[0] != names[1]:
        raise UnusableAdapter(
            f"was trained on {trained_on}, and the model is {model}. Serve it with its own base or, if the two have "
            "the same weights, correct base_model_name_or_path in its adapter_config.json"
        )


def check_shapes(shapes: dict[str, tuple[int, int]], model: str) -> None:
    """Compare each module's inputs and outputs with the model's config.json, where that is on this machine."""
    folder = folder_at_hand(model)
    config = read_json(folder / "config.json") if folder else {}
    config = config.get("text_config") or config
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    width = config.get("hidden_size") or config.get("n_embd")
    for module, shape in shapes.items():
        if layers and (layer_number(module) or 0) >= layers:
            raise other_base(model, f"it has weights for {module}, and the model has {layers} layers")
        # Latent attention has projections between two other sizes.
        if width and width not in shape and "kv_lora_rank" not in config:
            raise other_base(model, f"its {module} is {shape[0]} by {shape[1]}, and the model's hidden size is {width}")


def layer_number(module: str) -> int | None:
    found = _LAYER_NUMBER.search(module)
    return int(found[1]) if found else None


def other_base(model: str, evidence: str) -> UnusableAdapter:
    return UnusableAdapter(
        f"is for another base than {model}: {evidence}. Serve it with the model that it was trained on"
    )


def _hub_name(model: str) -> str | None:
    found = _HUB_CACHE_FOLDER.fullmatch(model) or (None if Path(model).is_dir() else _HUB_ID.fullmatch(model))
    return found[1].casefold() if found else None
