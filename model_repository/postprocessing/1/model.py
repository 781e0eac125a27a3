"""One chunk to every output tensor, and an ack back to the engine step."""

import json
from typing import Any

from triton_tally.postprocess.outputs import Postprocessor
from triton_tally.protocol.acks import AckSender, AckStatus
from triton_tally.protocol.errors import TallyError, from_tagged
from triton_tally.protocol.messages import CHUNKS, Chunk
from triton_tally.protocol.tensors import OUTPUTS
from triton_tally.triton import io, paths, stub

NAMES = {name: tensor.step_name for name, tensor in OUTPUTS.items()}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting(args) as settings:
            check_keeps_order(json.loads(args["model_config"]))
            self.postprocessor = Postprocessor(paths.engine_directory(settings).vocabulary())
            self.acks = AckSender()
        stub.start_heartbeat(args)

    @stub.watched
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        try:
            chunk = CHUNKS.unpack(request.inputs()[0].as_numpy())
            if failure := from_tagged(chunk.error):
                raise failure
            return self.acknowledged_response(request, chunk) if chunk.ack_id else self.response(chunk)
        except Exception as error:
            return io.error_response(error)

    def acknowledged_response(self, request: Any, chunk: Chunk) -> Any:
        left = request.is_cancelled()
        if left or not chunk.finish_reason:  # first, so that the next chunk is on its way while this one is worked on
            self.acks.send(chunk.ack_id, AckStatus.CLIENT_LEFT if left else AckStatus.TAKEN)
        try:
            response = self.response(chunk)
        except Exception:
            self.acks.send_and_wait(chunk.ack_id, AckStatus.FAILED)
            raise
        if chunk.finish_reason and not left:
            self.acks.send_and_wait(chunk.ack_id, AckStatus.FINISHED)
        return response

    def response(self, chunk: Chunk) -> Any:
        return io.response({NAMES[name]: array for name, array in self.postprocessor.outputs(chunk).items()})


def check_keeps_order(config: dict[str, Any]) -> None:
    """A stream's responses, and the engine step's fences, have to pass through one queue in order."""
    instances = sum(group["count"] * max(len(group.get("gpus", ())), 1) for group in config["instance_group"])
    if instances != 1:
        raise TallyError(f"postprocessing must have 1 instance, because more would reorder streams, got {instances}.")
    if "dynamic_batching" in config:
        raise TallyError("postprocessing must not have dynamic_batching, which hides that a client has left.")
