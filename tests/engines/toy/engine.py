from triton_tally.engines.base import Capabilities, Engine
from triton_tally.protocol.engine import Update


class ToyEngine(Engine):
    capabilities = Capabilities(batch_size=3)

    def __init__(self, directory, settings, sink):
        self._step, self._sink = int((directory.path / "step").read_text()), sink

    def submit(self, key, request):
        ids = [request.prompt[-1] + self._step * number for number in range(1, request.max_tokens + 1)]
        self._sink([Update(key, ids, finished=True)])

    def abort(self, key):
        """Every request has ended already."""

    def close(self):
        """It has no threads."""
