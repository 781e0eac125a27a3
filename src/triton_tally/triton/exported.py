"""What the `model.py` of an exported model calls. Users keep those files, so this function is public."""

from importlib.util import module_from_spec, spec_from_file_location

from triton_tally.server.binary import model_repository


def model_class(role: str) -> type:
    """The installed release's `TritonPythonModel` for a folder of its own model repository, such as `preprocessing`."""
    spec = spec_from_file_location(f"tally_{role}", model_repository() / role / "1" / "model.py")
    if not (spec and spec.loader):
        raise ImportError(f"Tally has no model {role}")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module.TritonPythonModel
