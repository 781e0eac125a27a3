"""Text to ids: emits INPUT_ID, INPUT_TOKEN_LEN and the validated options."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from triton_tally.preprocess.inputs import check_size, size_of
from triton_tally.preprocess.preprocessor import Preprocessor, only_tokenizes
from triton_tally.preprocess.rows import Envelope, count_rows, prepare_rows
from triton_tally.preprocess.submissions import prepare_batch
from triton_tally.protocol.channel import SMALL_REQUEST_BYTES, SUBMISSIONS, Submission, packed_size
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.protocol.messages import JOBS, Generate, Job
from triton_tally.protocol.model_names import EXPORT_AGAIN, UNARY, ModelNames
from triton_tally.protocol.tensors import CHANNEL, INPUT_ID, INPUT_NAMES, INPUT_TOKEN_LEN, JOB
from triton_tally.triton import io, stub, workers
from triton_tally.triton.meters import StepMeters

THREADS = 4  # for the requests that are not small, so that they hold up no other
DOCUMENT_BYTES = 256 << 10  # a longer text takes up to seconds to tokenize whole, so those have threads of their own
DOCUMENT_THREADS = 2


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting(args) as settings:
            self.settings = settings
            # Earlier exports lack `batch_index` and the outputs of `return_perf_metrics`, which came with this input.
            self.is_current = any(each["name"] == "PRIORITY" for each in json.loads(args["model_config"])["input"])
            self.preprocessor = Preprocessor(stub.engine_directory(settings), settings)
            self.meters = StepMeters(ModelNames.of_step(args["model_name"], "preprocessing").ensemble, "preprocessing")
            bytes_per_thread = 2 * settings.max_body_bytes
            self.workers = workers.Workers(THREADS, THREADS * bytes_per_thread, self.meters.refused)
            self.documents = workers.Workers(DOCUMENT_THREADS, DOCUMENT_THREADS * bytes_per_thread, self.meters.refused)
        stub.start_heartbeat(args)

    @stub.watched
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                arrays = {INPUT_NAMES[name]: array for name, array in io.arrays(request).items()}
                submission = SUBMISSIONS.unpack(arrays[CHANNEL.name]) if CHANNEL.name in arrays else None
                if not submission:  # whose requests are checked one by one
                    check_size(arrays, self.settings.max_body_bytes)
            except Exception as error:
                self.meters.refused(error)
                workers.refuse(request, error)
                continue
            if submission:
                work, size = partial(self.prepare_batch, submission), size_of(arrays)
                is_small = all(packed_size(inputs) <= SMALL_REQUEST_BYTES for _, inputs in submission.requests)
            else:
                work, size = partial(self.prepare, request, arrays), size_of(arrays)
                is_small = size <= SMALL_REQUEST_BYTES
            if is_small:
                workers.answer(request, work)
            elif size > DOCUMENT_BYTES and only_tokenizes(arrays):
                self.documents.answer(request, work, size)
            else:
                self.workers.answer(request, work, size)

    def prepare(self, request: Any, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        parameters = io.parameters(request)
        envelope = Envelope(io.request_id(request), request.timeout() / 1e6, parameters.get(UNARY) is True)
        with self.counting_refusal():
            if not self.is_current:
                check_needs_no_new_output(arrays)
            job = prepare_rows(arrays, envelope, partial(self.preprocessor.prepare, parameters=parameters))
        return outputs(job.with_prompt([]), job.request.prompt) if isinstance(job, Generate) else outputs(job)

    def prepare_batch(self, submission: Submission) -> dict[str, np.ndarray]:
        return outputs(prepare_batch(submission, self.gateways_job))

    def gateways_job(self, arrays: Mapping[str, np.ndarray]) -> Job:
        with self.counting_refusal():
            check_size(arrays, self.settings.max_body_bytes)
            return self.preprocessor.prepare(arrays, {})

    @contextmanager
    def counting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.meters.refused(error)
            raise

    def finalize(self) -> None:
        self.workers.close()
        self.documents.close()


def check_needs_no_new_output(arrays: Mapping[str, np.ndarray]) -> None:
    for name in ("return_perf_metrics", "return_kv_cache_reuse_stats"):
        if np.any(arrays.get(name)):
            raise InvalidRequest(f"{EXPORT_AGAIN} (for {name})", name)
    if count_rows(arrays) > 1:
        raise InvalidRequest(f"{EXPORT_AGAIN} (for several prompts)", "text_input")


def outputs(job: Job, prompt: Sequence[int] = (0,)) -> dict[str, np.ndarray]:
    """Only a generation has a prompt, but the engine step's inputs are required."""
    return {
        INPUT_ID.name: np.array([prompt], np.int32),
        INPUT_TOKEN_LEN.name: np.array([[len(prompt)]], np.int32),
        JOB.name: JOBS.pack(job),
    }
