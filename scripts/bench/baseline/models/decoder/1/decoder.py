"""Decodes each response's one token with the model's tokenizer."""

import os
from typing import Any

import numpy as np
import triton_python_backend_utils as pb
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.tokenizer = Tokenizer.from_file(os.environ["BASELINE_TOKENIZER"])

    def execute(self, requests: list[Any]) -> list[Any]:
        texts = (self.tokenizer.decode(request.inputs()[0].as_numpy()[0].tolist()) for request in requests)
        return [pb.InferenceResponse([pb.Tensor("TEXT", np.array([[text.encode()]], object))]) for text in texts]
