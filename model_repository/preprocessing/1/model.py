"""Text to ids: emits INPUT_ID, INPUT_TOKEN_LEN and the validated options."""

import json
from functools import partial
from typing import Any

import numpy as np

from triton_tally.preprocess.inputs import check_size, size_of
from triton_tally.preprocess.preprocessor import Preprocessor, only_tokenizes
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.protocol.messages import JOBS, Generate
from triton_tally.protocol.model_names import EXPORT_AGAIN, ModelNames
from triton_tally.protocol.tensors import INPUT_ID, INPUT_NAMES, INPUT_TOKEN_LEN, JOB
from triton_tally.triton import io, stub, workers
from triton_tally.triton.meters import StepMeters

LARGE_BYTES = 16 << 10  # a larger request goes to a thread, so that it holds up no other
THREADS = 4
DOCUMENT_BYTES = 256 << 10  # a longer text takes up to seconds to tokenize whole, so those have threads of their own
DOCUMENT_THREADS = 2


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting(args) as settings:
            self.settings = settings
            # Earlier exports declare `return_perf_metrics` but not its outputs, which came with this input.
            self.has_times = any(each["name"] == "RETURN_COST" for each in json.loads(args["model_config"])["input"])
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
                check_size(arrays, self.settings.max_body_bytes)
            except Exception as error:
                self.meters.refused(error)
                workers.refuse(request, error)
                continue
            work = partial(self.prepare, request, arrays)
            if (size := size_of(arrays)) > DOCUMENT_BYTES and only_tokenizes(arrays):
                self.documents.answer(request, work, size)
            elif size > LARGE_BYTES:
                self.workers.answer(request, work, size)
            else:
                workers.answer(request, work)

    def prepare(self, request: Any, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            if not self.has_times and np.any(arrays.get("return_perf_metrics")):
                raise InvalidRequest(f"{EXPORT_AGAIN} (for return_perf_metrics)", "return_perf_metrics")
            job = self.preprocessor.prepare(arrays, io.parameters(request))
        except Exception as error:
            self.meters.refused(error)
            raise
        prompt = [0]  # the other jobs have none, but the engine step's inputs are required
        if isinstance(job, Generate):
            prompt, job = job.request.prompt, job.with_prompt([])
        return {
            INPUT_ID.name: np.array([prompt], np.int32),
            INPUT_TOKEN_LEN.name: np.array([[len(prompt)]], np.int32),
            JOB.name: JOBS.pack(job),
        }

    def finalize(self) -> None:
        self.workers.close()
        self.documents.close()
