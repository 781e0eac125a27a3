"""Prepares each request of a gateway's submission as if it had come alone."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec import Raw, msgpack

from triton_tally.preprocess.lanes import Lanes
from triton_tally.preprocess.rows import Envelope
from triton_tally.protocol.channel import MOST_REQUESTS, NAME_BYTES, PackedInputs, Submission
from triton_tally.protocol.errors import Deferred, InvalidRequest, as_request_error, refuse
from triton_tally.protocol.limits import check_count
from triton_tally.protocol.messages import Batch, Job, Refused
from triton_tally.protocol.tensors import CHANNEL, DTYPES, OPTIONS
from triton_tally.runtime.tasks import Deadline

# A submission has one response, so its requests wait for each other. After so long, the gateway is told to send
# those that are not ready again, each alone.
_SHARED = Deadline(0.15, lambda _: Deferred("send this request alone"))


def prepare_batch(submission: Submission, lanes: Lanes, done: Callable[[Job], None]) -> None:
    """`done` is called once, from any thread, unless this raises."""
    if len(submission.channel) != NAME_BYTES:
        raise refuse(CHANNEL.name, f"must name its channel with {NAME_BYTES} bytes", len(submission.channel))
    check_count(CHANNEL.name, len(submission.requests), "requests", MOST_REQUESTS, "the limit of a submission")
    batch, lock = Batch(submission.channel, submission.action, []), threading.Lock()
    expected = len(submission.requests)

    def add(number: int, job: Job | Exception) -> None:
        try:
            if isinstance(job, Exception):
                job = Refused(as_request_error(job).tagged())
            packed = msgpack.encode(job)
        except Exception as error:
            packed = msgpack.encode(Refused(as_request_error(error).tagged()))
        with lock:
            batch.jobs.append((number, Raw(packed)))
            if len(batch.jobs) < expected:
                return
        batch.jobs.sort(key=lambda job: job[0])  # the order of arrival
        done(batch)

    is_alone = expected == 1 and submission.action == "feed"  # others wait for a channel to open
    for number, inputs in submission.requests:
        try:
            arrays = _arrays(inputs)
        except InvalidRequest as error:
            add(number, error)
        else:
            lanes.submit(arrays, {}, Envelope(), partial(add, number), None if is_alone else _SHARED)
    if not expected:
        done(batch)


def _arrays(inputs: PackedInputs) -> dict[str, np.ndarray]:
    try:
        return {name: _array(DTYPES[OPTIONS[name].dtype], value) for name, value in inputs.items()}
    except (KeyError, ValueError):
        raise refuse(CHANNEL.name, "is for the gateway alone", list(inputs)) from None


def _array(dtype: type, value: bytes | list[bytes]) -> np.ndarray:
    return np.frombuffer(value, dtype)[None] if isinstance(value, bytes) else np.array([value], dtype)
