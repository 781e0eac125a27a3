"""Building for `openvino`: export the model, store its weights, and compare the result with transformers."""

from importlib.util import find_spec
from typing import Any

from triton_tally.engines.recipe import BuildJob, BuildOptions, Built
from triton_tally.protocol.errors import TallyError, first_line

_LAYER_TYPES = {"full_attention", "sliding_attention"}


def check(options: BuildOptions) -> None:
    options.allow_only("openvino", "max_seq_len")
    if missing := [name for name in ("openvino", "torch", "llguidance") if not find_spec(name)]:
        raise TallyError(f"The openvino engine needs {' and '.join(missing)}: pip install 'triton-tally[cpu]'.")


def build(job: BuildJob) -> Built:
    from triton_tally.engines.openvino import export, selfcheck, weights

    _check_config(job.config, job.context_length)
    job.progress("Loading the weights")
    with export.quietly():
        model = export.load(job.weights(), job.options.trust_remote_code)
        try:
            reference = selfcheck.Reference.of(model, job.context_length)
            job.progress("Exporting to OpenVINO")
            graph, layers = export.export(model)
        except Exception as error:
            raise _unsupported(job.config, first_line(error)) from error
        weights.join_projections(graph)
        precision = weights.compress(graph)
    _check_window(job.config, job.context_length, any(layer.window for layer in layers))
    job.progress(f"Writing the model, with {precision} weights")
    export.save(graph, layers, job.target)
    del model, graph
    job.progress("Comparing it with transformers")
    try:
        difference = reference.compare(job.target)
    except (RuntimeError, TallyError) as error:
        raise _unsupported(job.config, str(error).strip().splitlines()[-1]) from error
    return Built("float32", job.context_length, {"weights": precision, "log_prob_error": difference})


def _check_config(config: Any, context_length: int) -> None:
    """Refuse what only goes wrong in a long text, where the comparison with transformers does not look."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise _unsupported(config, "it has an encoder")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise _unsupported(config, f"it has {min(others)} layers")
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
        if context_length > limit:
            raise _too_long(config, "its rotary frequencies change with the length", limit)


def _check_window(config: Any, context_length: int, exported: bool) -> None:
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < context_length and not exported:
        raise _too_long(config, "its sliding window cannot be exported", window)


def _too_long(config: Any, reason: str, limit: int) -> TallyError:
    return _unsupported(config, f"{reason}, unless you pass --max-seq-len {limit}")


def _unsupported(config: Any, reason: str) -> TallyError:
    return TallyError(f"The openvino engine cannot run this {config.model_type} model: {reason.rstrip('.')}.")
