"""Triton turns a key that it does not know into a request parameter. Some of those are meant as options."""

import re
from collections.abc import Mapping
from functools import lru_cache

from triton_tally.preprocess.inputs import unsupported
from triton_tally.protocol.errors import refuse
from triton_tally.protocol.tensors import INPUTS

# Other servers' options: the value that changes nothing, if there is one, and the input to use instead.
_FOREIGN: dict[str, tuple[object, str]] = {
    "beam_search_diversity_rate": (0, ""),
    "best_of": (1, "beam_width"),
    "do_sample": (None, "temperature"),
    "early_stopping": (False, ""),
    "echo": (False, "exclude_input_in_output"),
    "len_penalty": (1, "length_penalty"),
    "logprobs": (False, "return_log_probs"),
    "max_length": (None, "max_tokens"),
    "max_new_tokens": (None, "max_tokens"),
    "min_new_tokens": (0, "min_tokens"),
    "n": (1, ""),
    "no_repeat_ngram_size": (0, ""),
    "num_beams": (1, "beam_width"),
    "num_draft_tokens": (0, ""),
    "prompt": (None, "text_input"),
    "request_output_len": (None, "max_tokens"),
    "runtime_top_k": (0, "top_k"),
    "runtime_top_p": (0, "top_p"),
    "stop_sequences": ("", "stop_words"),
    "streaming": (False, "stream"),
    "top_logprobs": (0, "num_top_log_probs"),
    "typical_p": (1, ""),
}
_LONGEST = 64


def check_parameters(parameters: Mapping[str, object]) -> None:
    """Refuse what looks like an option. Anything else is the client's own business."""
    for name, value in parameters.items():
        if name in INPUTS:
            raise refuse(name, "must be sent as an input tensor, not as a request parameter", value)
        if name in _FOREIGN:
            neutral, instead = _FOREIGN[name]
            if value != neutral:
                raise unsupported(name, neutral, value, f"use {instead}" if instead else "Tally lacks it")
        elif len(name) <= _LONGEST and (meant := nearest_input(name)):
            raise refuse(name, f"is not an input (did you mean {meant}?)", value)


@lru_cache(1024)
def nearest_input(name: str) -> str | None:
    """The input that is one slip away, or two if its name is long."""
    typed = _letters(name.removeprefix("sampling_param_"))
    slips, nearest = min((_slips(typed, _letters(known)), known) for known in INPUTS)
    return nearest if slips <= (2 if len(nearest) > 8 else 1) else None


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _slips(a: str, b: str) -> int:
    """Edit distance, with two swapped letters as one edit."""
    if abs(len(a) - len(b)) > 2:
        return abs(len(a) - len(b))
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a, start=1):
        row = [i]
        for j, y in enumerate(b, start=1):
            best = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (x != y))
            swapped = i > 1 and j > 1 and x == b[j - 2] and y == a[i - 2]
            row.append(min(best, rows[-2][j - 2] + 1) if swapped else best)
        rows.append(row)
    return rows[-1][-1]
