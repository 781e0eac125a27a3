"""The request of one of Triton's own clients. Each row of its batch is a prompt, prepared as if it had come alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from triton_tally.protocol.billing import with_request_id
from triton_tally.protocol.errors import RequestError, refuse
from triton_tally.protocol.messages import Generate, Job, Prompts
from triton_tally.runtime.tasks import checkpoint

Arrays = Mapping[str, np.ndarray]

_PADDING = -1
_MOST_PADDED_ENTRIES = 1 << 22  # with their ids and spellings, some 100 MB
_FOR_ONE_PROMPT = ("tokenize_only", "detokenize_only", "probe", "cancel_group", "gateway_grant")


@dataclass(frozen=True)
class Envelope:
    """What a request has beside its inputs."""

    request_id: str = ""
    timeout: float = 0.0  # in seconds; 0 is none
    is_unary: bool = False


def count_rows(arrays: Arrays) -> int:
    """Triton has checked that all inputs agree on it."""
    return max(map(len, arrays.values()), default=1)


def prepare_rows(arrays: Arrays, envelope: Envelope, prepare: Callable[[Arrays], Job]) -> Job:
    if (count := count_rows(arrays)) == 1:
        jobs = [prepare(arrays)]
    else:
        for name in _FOR_ONE_PROMPT:
            if name in arrays and (arrays[name].dtype == object or arrays[name].any()):
                raise refuse(name, "needs a batch dimension of 1", list(arrays[name].shape))
        jobs = [_prepare_row(arrays, index, prepare) for index in range(count)]
    generations = [_addressed(job, envelope) for job in jobs if isinstance(job, Generate)]
    if not generations:
        return jobs[0]
    if envelope.is_unary:
        _check_padded_size(generations)
    return Prompts(generations, envelope.is_unary) if count > 1 or envelope.is_unary else generations[0]


def _prepare_row(arrays: Arrays, index: int, prepare: Callable[[Arrays], Job]) -> Job:
    checkpoint()
    row = {name: array[index : index + 1] for name, array in arrays.items()}
    if (ids := row.get("prompt_token_ids")) is not None:
        is_token = ids[0] != _PADDING
        row["prompt_token_ids"] = ids[:, : len(is_token) - is_token[::-1].argmax() if is_token.any() else 0]
    try:
        return prepare(row)
    except RequestError as error:
        raise type(error)(f"{error} (batch_index {index})", error.field) from None


def _addressed(job: Generate, envelope: Envelope) -> Generate:
    if not (envelope.request_id or envelope.timeout):
        return job
    return replace(job, billing=with_request_id(job.billing, envelope.request_id), timeout=envelope.timeout)


def _check_padded_size(jobs: list[Generate]) -> None:
    """Every row of a unary answer is as long and as wide as the largest, so one long row could swell all the others."""
    rows, length, width = sum(job.sequences for job in jobs), 0, 1
    for job in jobs:
        request = job.request
        generated = request.max_tokens * (request.log_probs or job.token_ids)
        length = max(length, generated, len(request.prompt) * (request.prompt_log_probs or job.token_ids))
        width = max(width, 1 + request.top_log_probs + len(request.log_prob_token_ids))
    if rows > 1 and rows * length * width > _MOST_PADDED_ENTRIES:
        rule = f"or the prompt must have at most {_MOST_PADDED_ENTRIES // (rows * width)} tokens"
        raise refuse("max_tokens", f"{rule} in a unary answer of {rows} rows, with {width} entries a token", length)
