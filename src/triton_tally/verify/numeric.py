"""How far the server's logprobs are from the reference's, for the very ids that the server returned."""

from collections.abc import Iterable, Iterator

import numpy as np

from triton_tally.protocol.engine import LOG_PROB_FLOOR
from triton_tally.verify.cases import TOP
from triton_tally.verify.reference import Scorer
from triton_tally.verify.transcript import Transcript

# The 16-bit ones leave room above the largest error that `make tolerances` finds on SmolLM2.
_TOLERANCES = {"float32": 1e-3, "float16": 0.2, "bfloat16": 1.5}
_QUANTIZED_TOLERANCE = 2.0  # an estimate, for a build that has not measured its error


def default_tolerance(precision: str) -> float:
    return _TOLERANCES.get(precision, _QUANTIZED_TOLERANCE)


def log_prob_errors(transcripts: Iterable[Transcript], scorer: Scorer) -> dict[str, list[float]]:
    """Absolute errors by kind. A value that is missing or not a number is infinitely wrong."""
    errors: dict[str, list[float]] = {"greedy": [], "sampled": [], "top-k": [], "chosen-token": [], "prompt": []}
    for t in transcripts:
        rows = np.maximum(scorer.rows(t.prompt + t.ids)[:-1], LOG_PROB_FLOOR)
        prompt, generated = rows[: len(t.prompt) - 1], rows[len(t.prompt) - 1 :]
        sampling_options = t.inputs.keys() & {"temperature", "frequency_penalty", "logit_bias_ids", "allowed_token_ids"}
        errors["sampled" if sampling_options else "greedy"] += _errors(
            generated, t.ids, t.joined("output_log_probs"), 1
        )
        errors["top-k"] += _top_errors(generated, t, "top")
        if chosen := t.inputs.get("log_prob_token_ids"):
            values = t.joined("selected_log_probs")
            errors["chosen-token"] += _errors(generated, chosen * len(t.ids), values, len(chosen))
        if t.inputs.get("return_prompt_log_probs"):
            errors["prompt"] += _errors(prompt, t.prompt[1:], t.joined("prompt_log_probs"), 1)
            errors["top-k"] += _top_errors(prompt, t, "prompt_top")
    return errors


def rank_faults(t: Transcript, scorer: Scorer, tolerance: float) -> Iterator[str]:
    """Tokens whose logprobs are within the tolerance of each other may rank either way."""
    rows, ranks = scorer.rows(t.prompt)[:-1], t.joined("prompt_ranks")
    if len(ranks) != len(rows):
        yield f"prompt_ranks has {len(ranks)} entries for {len(rows)} scored tokens"
        return
    for position, (row, token, rank) in enumerate(zip(rows, t.prompt[1:], ranks, strict=True), start=1):
        # A value that a recording lacks is NaN, and counts on neither side.
        best, worst = 1 + (row > row[token] + tolerance).sum(), len(row) - (row < row[token] - tolerance).sum()
        if not best <= rank <= worst:
            yield f"token {position} has the rank {rank}, and the reference allows {best} to {worst}"


def _top_errors(rows: np.ndarray, t: Transcript, prefix: str) -> list[float]:
    """Each value has to be that of its id, and also that of its rank."""
    values = t.joined(f"{prefix}_log_probs")
    best = np.argsort(-rows, axis=1)[:, :TOP].ravel().tolist()
    return _errors(rows, t.joined(f"{prefix}_ids"), values, TOP) + _errors(rows, best, values, TOP)


def _errors(rows: np.ndarray, ids: list[int], values: list[float], width: int) -> list[float]:
    if not (len(ids) == len(values) == len(rows) * width and np.isfinite(values).all()):
        return [np.inf]
    expected = np.take_along_axis(rows, np.array(ids, int).reshape(len(rows), width), axis=1).ravel()
    return np.abs(expected - values)[~np.isnan(expected)].tolist()
