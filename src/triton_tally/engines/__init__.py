"""The engines. Each is a package with a `build` module and an `engine` module, imported only when used."""

from importlib import import_module

from triton_tally.engines.base import Engine, Sink
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

CLASSES = {"trtllm": "TrtllmEngine", "openvino": "OpenVinoEngine", "replay": "ReplayEngine"}


def start_engine(directory: EngineDir, settings: Settings, sink: Sink) -> Engine:
    name = directory.manifest.engine
    engine = getattr(import_module(f"{__name__}.{name}.engine"), CLASSES[name])
    return engine(directory, settings, sink)
