"""One chunk to every output tensor, and a ack back to the engine step."""

from typing import Any

from triton_tally.postprocess.outputs import Postprocessor
from triton_tally.protocol.acks import AckSender
from triton_tally.protocol.errors import from_tagged
from triton_tally.protocol.messages import CHUNKS
from triton_tally.protocol.tensors import OUTPUTS
from triton_tally.store.directory import EngineDir
from triton_tally.triton import io, stub

NAMES = {name: tensor.step_name for name, tensor in OUTPUTS.items()}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting() as settings:
            self.postprocessor = Postprocessor(EngineDir.open(settings.engine_dir).vocabulary())
            self.acks = AckSender()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        try:
            chunk = CHUNKS.unpack(request.inputs()[0].as_numpy())
            if failure := from_tagged(chunk.error):
                raise failure
            if chunk.ack_id:  # first, so that the next chunk is on its way while this one is worked on
                self.acks.acknowledge(chunk.ack_id, request.is_cancelled())
            return io.response({NAMES[name]: array for name, array in self.postprocessor.outputs(chunk).items()})
        except Exception as error:
            return io.error_response(error)
