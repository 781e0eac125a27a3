"""The YAML file of further LLM API options."""

import difflib
import json
from collections.abc import Iterator
from typing import Any, get_args

import yaml

from triton_tally.engines.trtllm.library import Backend, Library, field_names
from triton_tally.runtime.errors import TallyError
from triton_tally.runtime.files import read_text
from triton_tally.settings import flag

Options = dict[str, Any]

BUILD_ONLY = ("build_config", "quant_config", "calib_config", "workspace")

_FLAGS = (
    "model",
    "dtype",
    "trust_remote_code",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "max_batch_size",
    "max_seq_len",
    "max_beam_width",
)
# With any of these changed, the library would return other things than the ids and logprobs asked for.
_FIXED = (
    "tokenizer",
    "skip_tokenizer_init",
    "num_postprocess_workers",
    "guided_decoding_backend",
    "gather_generation_logits",
    "batched_logits_processor",
    "generation_config",
    "sampler_type",
)


def read_options(path: str | None) -> Options:
    if not path:
        return {}
    try:
        options = yaml.safe_load(read_text(path))
        json.dumps(options)  # the manifest will hold them
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise TallyError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict | None):
        raise TallyError(f"{path} must hold `name: value` lines, got a {type(options).__name__}.")
    return options or {}


def take_backend(options: Options, library: Library, default: Backend) -> Backend:
    """Remove `backend` from the options, because the library wants it chosen by class."""
    backend = options.pop("backend", default)
    if backend not in ("tensorrt", "pytorch"):
        raise TallyError(f"The LLM option backend must be tensorrt or pytorch, got {backend!r}.")
    if backend == "tensorrt" and not library.compiles:
        raise TallyError(
            f"TensorRT-LLM {library.version} has no TensorRT backend, so it neither compiles nor runs "
            "TensorRT engines: build from the model alone, or use TensorRT-LLM 1.2."
        )
    return backend


def check_options(options: Options, library: Library, backend: Backend) -> None:
    """Refuse a name that the library lacks, before the minutes that it takes to load a model."""
    for name in [*options, *_section(options, "build_config")]:
        if name in _FLAGS:
            raise TallyError(f"{name} does not belong in the LLM options: use {flag(name)}.")
    for name in options:
        if name in _FIXED:
            raise TallyError(f"The LLM option {name} cannot be set: Tally's accounting depends on it.")
    for name in ("speculative_config", "cuda_graph_config", "kv_cache_config"):
        if options.get(name) is not None:
            _section(options, name)
    owner = f"TensorRT-LLM {library.version}'s {backend} backend"
    _check_names(options, library.arguments_class(backend), owner)
    for name, kind in (("build_config", "BuildConfig"), ("quant_config", "QuantConfig")):
        if name in options:
            _check_names(_section(options, name), getattr(library.api, kind), owner, f"{name}.")


def merged(base: Options, over: Options) -> Options:
    both = {k: merged(v, over[k]) for k, v in base.items() if {type(v), type(over.get(k))} == {dict}}
    return base | over | both


def _section(options: Options, name: str) -> Options:
    if not isinstance(section := options.get(name, {}), dict):
        raise TallyError(f"The LLM option {name} must hold `name: value` lines, got {section!r}.")
    return section


def _check_names(options: Options, kind: Any, owner: str, path: str = "") -> None:
    known = field_names(kind)
    for name, value in options.items():
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f" Did you mean {path}{near[0]}?" if near else ""
            raise TallyError(f"{path}{name} is not an option of {owner}.{hint}")
        field = getattr(kind, "model_fields", {}).get(name)
        inner = list(_option_classes(field.annotation)) if field else []
        if isinstance(value, dict) and len(inner) == 1:  # among several, only the library knows which applies
            _check_names(value, inner[0], owner, f"{path}{name}.")


def _option_classes(annotation: Any) -> Iterator[Any]:
    """The classes with fields that a type, or a union of types, admits."""
    if field_names(annotation):
        yield annotation
    elif type(None) in get_args(annotation):
        for member in get_args(annotation):
            yield from _option_classes(member)
