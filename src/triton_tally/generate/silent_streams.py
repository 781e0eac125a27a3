"""Tells a gateway that a stream will not be refused, so that it can send the headers long before the first token.

Most streams have a token within a moment. Those get no notice, which would cost a frame.
"""

from concurrent.futures import Future
from typing import Any

from triton_tally.engines.base import Engine
from triton_tally.generate.requests import OpenRequest
from triton_tally.protocol.messages import Chunk, OutputOptions

_SILENCE_SECONDS = 0.2


class SilentStreams:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._compiling: dict[OpenRequest, Future[Any] | None] = {}  # None until it has been checked

    def add(self, request: OpenRequest) -> None:
        self._compiling[request] = None

    def tick(self, now: float) -> None:
        for request in list(self._compiling):
            try:
                if self._is_waiting(request, now):
                    continue
            except Exception as error:
                request.delivery.fail(request, error)
            if compiling := self._compiling.pop(request):
                compiling.cancel()

    def _is_waiting(self, request: OpenRequest, now: float) -> bool:
        """It sends the notice once that is due."""
        if not request.sequences or request.sequences[0].index or request.sequences[0].output.count:
            return False
        if now - request.arrived < _SILENCE_SECONDS:
            return True
        compiling = self._compiling[request] or self._engine.check(request.sequences[0].output.job.request)
        self._compiling[request] = compiling
        if compiling:
            if not compiling.done():
                return True
            compiling.result()
        request.responder.send(Chunk(OutputOptions(), "", is_accepted=True), final=False)
        return False
