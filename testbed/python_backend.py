"""What Tally's models use of `triton_python_backend_utils`, which exists only inside Triton."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tritonclient import utils

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TritonModelException = RuntimeError
serialize_byte_tensor, numpy_to_triton_type = utils.serialize_byte_tensor, utils.np_to_triton_dtype

QUEUES: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
"""By a model's name. As in a stub, its `execute` is given one request at a time, in order."""


class Tensor:
    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.as_numpy, self.shape = lambda: name, lambda: array, lambda: array.shape


@dataclass
class TritonError:
    text: str
    code: str = ""
    INVALID_ARG = UNAVAILABLE = NOT_FOUND = INTERNAL = ""  # a gRPC stream carries only the text


@dataclass
class InferenceResponse:
    tensors: Sequence[Tensor] = ()
    error: TritonError | None = None

    def has_error(self) -> bool:
        return self.error is not None


class InferenceRequest:
    """A model's own call. The only one here is the engine step's fence, which waits for its turn in a queue."""

    def __init__(self, model_name: str, **_: Any) -> None:
        self.exec = lambda: QUEUES[model_name].submit(InferenceResponse).result()


class Request:
    """What `execute` is given. It is its own response sender."""

    def __init__(self, inputs: list[Tensor], sent: Any, send: Callable, is_cancelled: Callable[[], bool]) -> None:
        """`sent` is the client's gRPC message."""
        values = {name: given.ListFields()[0][1] for name, given in sent.parameters.items()}
        timeout, _ = values.pop("timeout", 0), values.pop("priority", 0)
        parameters, self.request_id, self.timeout = json.dumps(values), lambda: sent.id, lambda: timeout
        self.inputs, self.parameters, self.get_response_sender = lambda: inputs, lambda: parameters, lambda: self
        self.send, self.is_cancelled = send, is_cancelled


class MetricFamily:
    COUNTER = GAUGE = HISTOGRAM = ""
    samples: ClassVar[dict[str, float]] = {}  # where the next family writes, keyed as in `LocalServer.metrics`

    def __init__(self, name: str, **_: Any) -> None:
        self.Metric = lambda labels, samples=self.samples, **_: _Metric(samples, name, labels)


class _Metric:
    def __init__(self, samples: dict[str, float], name: str, labels: dict[str, str]) -> None:
        own = ",".join(f'{label}="{value}"' for label, value in sorted(labels.items()) if label != "model")
        self._samples, self._key = samples, f"{name}{{{own}}}" if own else name
        self.set(0)

    def set(self, value: float) -> None:
        self._samples[self._key] = value

    def increment(self, amount: float) -> None:
        self._samples[self._key] += amount

    observe = increment
