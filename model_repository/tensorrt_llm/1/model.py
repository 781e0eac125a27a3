"""Ids to scored ids: hands each request to the dispatcher, which answers it from a thread of its own."""

from typing import Any

from msgspec.structs import replace

from triton_tally.generate.dispatcher import Dispatcher
from triton_tally.protocol.messages import JOBS
from triton_tally.protocol.tensors import JOB
from triton_tally.store.directory import EngineDir
from triton_tally.triton import io, stub
from triton_tally.triton.meters import TritonMeters


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with stub.starting() as settings:
            self.dispatcher = Dispatcher(EngineDir.open(settings.engine_dir), settings, TritonMeters(), stub.die)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = io.StreamResponder(request)
            try:
                arrays = io.arrays(request)
                job, prompt = JOBS.unpack(arrays[JOB.name]), arrays["input_ids"].ravel().tolist()
            except Exception as error:
                responder.fail(error)
            else:
                self.dispatcher.submit(replace(job, request=replace(job.request, prompt=prompt)), responder)

    def finalize(self) -> None:
        self.dispatcher.close()
