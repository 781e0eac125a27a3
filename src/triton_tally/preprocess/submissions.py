"""Prepares each request of a gateway's submission as if it had come alone."""

from collections.abc import Callable, Mapping

import numpy as np
from msgspec import Raw, msgpack

from triton_tally.protocol.channel import MOST_REQUESTS, NAME_BYTES, PackedInputs, Submission
from triton_tally.protocol.errors import as_request_error, refuse
from triton_tally.protocol.limits import check_count
from triton_tally.protocol.messages import Batch, Job, Refused
from triton_tally.protocol.tensors import CHANNEL, DTYPES, OPTIONS


def prepare_batch(submission: Submission, prepare: Callable[[Mapping[str, np.ndarray]], Job]) -> Batch:
    if len(submission.channel) != NAME_BYTES:
        raise refuse(CHANNEL.name, f"must name its channel with {NAME_BYTES} bytes", len(submission.channel))
    check_count(CHANNEL.name, len(submission.requests), "requests", MOST_REQUESTS, "the limit of a submission")
    jobs = []
    for number, inputs in submission.requests:
        try:
            job = msgpack.encode(prepare(_arrays(inputs)))
        except Exception as error:
            job = msgpack.encode(Refused(as_request_error(error).tagged()))
        jobs.append((number, Raw(job)))
    return Batch(submission.channel, submission.action, jobs)


def _arrays(inputs: PackedInputs) -> dict[str, np.ndarray]:
    try:
        return {name: _array(DTYPES[OPTIONS[name].dtype], value) for name, value in inputs.items()}
    except (KeyError, ValueError):
        raise refuse(CHANNEL.name, "is for the gateway alone", list(inputs)) from None


def _array(dtype: type, value: bytes | list[bytes]) -> np.ndarray:
    return np.frombuffer(value, dtype)[None] if isinstance(value, bytes) else np.array([value], dtype)
