"""At each step, every open request gets the next id of its own prompt, in a response of its own."""

import os
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.arrivals: SimpleQueue[Iterator[bool]] = SimpleQueue()
        threading.Thread(target=self.run, args=(float(os.environ["BASELINE_STEP_MS"]) / 1000,), daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            prompt = pb.get_input_tensor_by_name(request, "PROMPT").as_numpy()[0].tolist()
            max_tokens = pb.get_input_tensor_by_name(request, "MAX_TOKENS").as_numpy().item()
            self.arrivals.put(responses(request.get_response_sender(), prompt, max_tokens))

    def run(self, step_seconds: float) -> None:
        streams: list[Iterator[bool]] = []
        while True:
            while not (streams and self.arrivals.empty()):
                streams.append(self.arrivals.get())
            due = time.monotonic() + step_seconds
            streams = [stream for stream in streams if next(stream)]
            time.sleep(max(due - time.monotonic(), 0))


def responses(sender: Any, prompt: list[int], max_tokens: int) -> Iterator[bool]:
    """Sends one response each time that it is advanced, and yields whether another follows."""
    for count in range(1, max_tokens + 1):
        token = pb.Tensor("TOKEN", np.array([[prompt[(count - 1) % len(prompt)]]], np.int32))
        response = pb.InferenceResponse([token, pb.Tensor("COUNT", np.array([[count]], np.int32))])
        sender.send(response, 0 if count < max_tokens else pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        yield count < max_tokens
