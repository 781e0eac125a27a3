"""Texts to vectors."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from triton_tally.embed.embedder import Embedder, Result
from triton_tally.generate.metrics import EMBEDDING_TOKENS
from triton_tally.preprocess.inputs import check_size, read_tensor
from triton_tally.protocol.billing import gateway_error, read_billing
from triton_tally.protocol.description import EmbeddingDescription
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.protocol.tensors import EMBEDDING_INPUTS
from triton_tally.runtime import paths
from triton_tally.runtime.heap import reuse_large_blocks
from triton_tally.triton import io, stub, workers
from triton_tally.triton.meters import EmbeddingMeters
from triton_tally.usage.recorder import Recorder

NO_MODEL = (
    "this server has no embedding model: start it with --embedding-model HUB_ID_OR_DIR "
    "(EMBEDDING_MODEL= for make, TALLY_EMBEDDING_MODEL for plain tritonserver)"
)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting(args) as settings:
            reuse_large_blocks()
            self.settings = settings
            self.name = paths.readable(settings.embedding_model) or None
            loadable = replace(settings, embedding_model=paths.loadable(settings.embedding_model))
            self.recorder = stub.start_recorder(settings) if self.name else Recorder()
            self.meters = EmbeddingMeters(args["model_name"])
            self.embedder = Embedder(loadable, self.name, self.recorder, self.meters.refused) if self.name else None
        stub.start_heartbeat(args)

    @stub.watched
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                self.start(request)
            except Exception as error:
                self.meters.refused(error)
                workers.refuse(request, error)

    def start(self, request: Any) -> None:
        arrays = io.arrays(request)
        check_size(arrays, self.settings.max_body_bytes)
        values = {name: read_tensor(EMBEDDING_INPUTS[name], array) for name, array in arrays.items()}
        if values.get("probe"):
            busy = self.embedder.open_requests if self.embedder else 0
            database = self.recorder.database_id, self.recorder.has_keys
            description = msgspec.json.encode(EmbeddingDescription(self.name, busy, *database))
            workers.answer(request, lambda: {"description": np.array([description], object)})
        elif not self.embedder:
            raise InvalidRequest(NO_MODEL, "model")
        elif error := gateway_error(billing := read_billing(values)):
            self.embedder.fail(billing.request_id, error)
            workers.answer(request, dict)
        else:
            self.embedder.submit(values, billing, partial(self.finish, request, values))

    def finish(self, request: Any, values: dict[str, Any], result: Result) -> None:
        if isinstance(result, Exception):
            workers.refuse(request, result)
        else:
            workers.answer(request, partial(self.outputs, values, *result))

    def outputs(self, values: dict[str, Any], vectors: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        if values.get("tokenize_only"):
            return {"num_input_tokens": counts}
        self.meters.add(EMBEDDING_TOKENS, int(counts.sum()))
        return {"embedding": vectors} | ({"num_input_tokens": counts} if values.get("return_num_input_tokens") else {})

    def finalize(self) -> None:
        self.recorder.close()
