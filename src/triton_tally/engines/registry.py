"""The engines by name."""

from importlib import import_module
from types import ModuleType

from triton_tally.engines.base import Engine, Sink
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

CLASSES = {"trtllm": "TrtllmEngine", "openvino": "OpenVinoEngine", "replay": "ReplayEngine"}


def start_engine(directory: EngineDir, settings: Settings, sink: Sink) -> Engine:
    name = directory.manifest.engine
    engine = getattr(import_module(f"{__package__}.{name}.engine"), CLASSES[name])
    return engine(directory, settings, sink)


def build_module(name: str) -> ModuleType:
    """The module that builds for an engine: see `recipe.py`."""
    return import_module(f"{__package__}.{name}.build")
