"""Whether a job may start."""

import os
from itertools import chain

from triton_tally.protocol.errors import InvalidRequest, Overloaded, Unavailable
from triton_tally.protocol.messages import Job
from triton_tally.protocol.tensors import MAX_TOP_LOG_PROBS
from triton_tally.settings import DRAIN_VARIABLE, Settings
from triton_tally.store.directory import Manifest


def check_room(open_requests: int, batch_size: int, queue_size: int) -> None:
    if (drain_file := os.environ.get(DRAIN_VARIABLE)) and os.path.exists(drain_file):
        raise Unavailable("the server is shutting down")
    if open_requests >= batch_size + queue_size:
        raise Overloaded(
            f"the server is full, with a batch of {batch_size} and max_queue_size {queue_size}: try again later"
        )


def check_fits(job: Job, manifest: Manifest, settings: Settings) -> None:
    """Anyone can call `tensorrt_llm` without preprocessing, and an id out of range could crash an engine."""
    request = job.request
    ids = list(chain(request.prompt, request.end_ids, request.sampling.logit_bias, *request.sampling.bad_words))
    fits = 0 < len(request.prompt) <= manifest.context_length - request.max_tokens
    allowed = request.beam_width <= settings.max_beam_width and request.top_log_probs <= MAX_TOP_LOG_PROBS
    if request.resumes or not (
        fits and allowed and min(ids) >= 0 and max(ids) < manifest.vocab_size and all(job.stops)
    ):
        raise InvalidRequest("input_ids and JOB do not fit this model: call `ensemble` instead", "input_ids")
