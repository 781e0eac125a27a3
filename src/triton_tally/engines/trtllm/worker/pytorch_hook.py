"""The whole-batch hook of the PyTorch backend, which has no public one.

It wraps one private method, `PyExecutor._sample_async(scheduled_batch, batch_outputs)`. Each of the library's loops
calls that once in a step, between the forward pass and its own sampler. Unlike a logits processor, it comes after the
overlap scheduler has recorded the previous tokens, and it is not skipped for a request that is being recomputed.
`startup_check.py` proves all this on the running library.
"""

import functools
import logging
import math
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from triton_tally.engines.trtllm.worker.link import link_to
from triton_tally.engines.trtllm.worker.messages import SamplerJob
from triton_tally.engines.trtllm.worker.step import JobState, PendingReport, run_step
from triton_tally.sampling.torch_sampler import upload

_log = logging.getLogger(__name__)


@dataclass
class JobCarrier:
    """A logits processor that leaves the logits alone. It takes a job to every rank, and installs the hook there."""

    job: SamplerJob

    def __call__(self, req_id: int, logits: Any, token_ids: Any, stream_ptr: int | None, client_id: Any) -> None:
        try:
            _install(import_module("tensorrt_llm._torch.pyexecutor.py_executor").PyExecutor)
        except Exception as error:
            _log.warning("Tally's sampler found no way into this TensorRT-LLM: %r", error)


@functools.cache
def _install(executor_class: Any) -> None:
    sample_async = executor_class._sample_async

    @functools.wraps(sample_async)
    def hooked(executor: Any, scheduled_batch: Any, batch_outputs: Any, *more: Any, **named: Any) -> Any:
        try:
            if batch_outputs is not None and (sampled := sample_batch(scheduled_batch, batch_outputs)):
                job, report = sampled
                link_to(job.address).send_later(report)
        except Exception:
            _log.exception("Tally's sampler failed")
        return sample_async(executor, scheduled_batch, batch_outputs, *more, **named)

    executor_class._sample_async = hooked


def sample_batch(batch: Any, outputs: dict[str, Any]) -> tuple[SamplerJob, PendingReport] | None:
    """Sample for the requests that have a job. If there are any, give one of the jobs and the step's report."""
    prompts, generations = batch.context_requests, batch.generation_requests
    ends = _prompt_row_ends(prompts, len(generations), outputs)
    rows = [(end - 1, request) for end, request in zip(ends, prompts, strict=True) if request.is_last_context_chunk]
    rows += enumerate(generations, ends[-1] if ends else 0)
    entries = [(row, state, _new_tokens(request, state)) for row, request in rows if (state := _state(request))]
    if not entries:
        return None
    logits = outputs["logits"]

    def read(rows: list[int]) -> torch.Tensor:
        return logits.index_select(0, upload(rows, np.int64, logits))

    def force(rows: list[int], picks: torch.Tensor) -> None:
        places = upload(rows, np.int64, logits)
        logits.index_fill_(0, places, -math.inf)
        logits.index_put_((places, picks.squeeze(1)), logits.new_zeros(()))

    return entries[0][1].job, run_step(entries, read, force)


def _state(request: Any) -> JobState | None:
    carriers = getattr(request, "py_logits_post_processors", None)
    if carriers and isinstance(carriers[0], JobCarrier):
        # Taken off, or the library would inspect its signature and copy all the request's tokens in every step.
        request.tally_state, request.py_logits_post_processors = JobState(carriers[0].job), None
    return getattr(request, "tally_state", None)


def _new_tokens(request: Any, state: JobState) -> list[int]:
    known = len(state.tokens)
    if request.get_num_tokens(0) == known + 1:
        return [request.get_token(0, known)]
    return request.get_tokens(0)[known:]


def _prompt_row_ends(prompts: list[Any], generations: int, outputs: dict[str, Any]) -> list[int]:
    """Where each prompt's rows of logits end. The rows of the requests that are generating follow them.

    Once any prompt asks for context logits, the model returns a row for every token of every prompt, but the sampler
    of 1.2 and 1.3 counts one row for a prompt that did not ask. It would pick from the wrong rows, for the requests
    that it samples itself too. So the surplus rows are dropped here.
    """
    asked = [request.py_return_context_logits for request in prompts]
    if not any(asked) or len(outputs["logits"]) == len(prompts) + generations:
        return list(range(1, len(prompts) + 1))
    logits, sizes = outputs["logits"], [request.context_chunk_size for request in prompts]
    expected = [size if asks else 1 for size, asks in zip(sizes, asked, strict=True)]
    if sizes != expected and len(logits) == sum(sizes) + generations:
        kept = [row for end, count in zip(accumulate(sizes), expected, strict=True) for row in range(end - count, end)]
        kept += range(sum(sizes), len(logits))
        outputs["logits"] = logits.index_select(0, upload(kept, np.int64, logits))
    return list(accumulate(expected))
