"""`ensemble` for clients that need one response and no batch dimension."""

from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from triton_tally.preprocess.foreign_options import check_parameters
from triton_tally.protocol.errors import RequestError, from_tagged, refuse
from triton_tally.protocol.tensors import DTYPES, INPUTS, OUTPUTS
from triton_tally.triton import bls, io, stub, workers
from triton_tally.triton.meters import StepMeters

LARGEST_BATCH = 2048  # each open request has a thread, and the engine step is what refuses an overload


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting(args) as settings:
            self.ensemble = args["model_name"].removesuffix("_sync")
            self.meters = StepMeters(self.ensemble, "ensemble_sync")
            most = (settings.max_batch_size or LARGEST_BATCH) + settings.max_queue_size + 1
            self.workers = workers.Workers(most, most, self.meters.refused)
        stub.start_heartbeat(args)

    @stub.watched
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.workers.answer(request, partial(self.generate, request))

    def generate(self, request: Any) -> dict[str, np.ndarray]:
        try:
            call = ensemble_call(self.ensemble, request)
        except Exception as error:
            self.meters.refused(error)  # the ensemble's steps count their own refusals
            raise
        return outputs_of(bls.last_response(call))

    def finalize(self) -> None:
        self.workers.close()


def ensemble_call(ensemble: str, request: Any) -> Any:
    inputs = {name: batched(name, array) for name, array in io.arrays(request).items()}
    inputs["stream"] = np.array([[False]])
    inputs["notify_admission"] = inputs["late_errors_as_text"] = np.array([[True]])  # see `bls.last_response`
    # Checked here, because a call cannot pass on a parameter that is a float.
    parameters = io.parameters(request)
    check_parameters(parameters)
    passed = {name: value for name, value in parameters.items() if not isinstance(value, float)}
    return pb.InferenceRequest(
        model_name=ensemble, inputs=io.tensors(inputs), requested_output_names=[], parameters=passed
    )


def outputs_of(response: Any) -> dict[str, np.ndarray]:
    if response.has_error():
        raise failure(response.error().message())
    got = {tensor.name(): io.to_array(tensor) for tensor in response.output_tensors()}
    if got["finish_reason"].item() == b"error":
        raise failure(got["text_output"].item().decode())
    # In the order of the declarations, because LiteLLM takes the first output for the text.
    return {name: got[name] if name == "text_output" else got[name][0] for name in OUTPUTS if name in got}


def failure(message: str) -> RequestError:
    return from_tagged(message) or RequestError(message)


def batched(name: str, array: np.ndarray) -> np.ndarray:
    dtype = INPUTS[name].dtype
    if dtype == "UINT64" and array.min() < 0:
        raise refuse(name, "must be at least 0", int(array.min()))
    return array.astype(DTYPES[dtype])[None]
