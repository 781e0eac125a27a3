"""Whether the server behind the gateway is well, and what it said of itself last.

Triton gives a stub up if a request finds it paused for one second, so probes are sent as rarely as will do.
"""

import asyncio
import math
import time

from triton_tally.client import Client
from triton_tally.protocol import shared_memory
from triton_tally.protocol.description import EmbeddingDescription, ServerDescription
from triton_tally.protocol.errors import RequestError, Unavailable
from triton_tally.protocol.run_files import STUBS, RunFiles

_PATIENCE_SECONDS = 5.0
_PROBE_REUSE_SECONDS = 5.0
_DESCRIPTION_REUSE_SECONDS = 10.0


class Health:
    def __init__(self, client: Client, run_files: RunFiles | None) -> None:
        """`run_files` are given under `tally serve`, where the stubs' heartbeats take the place of further probes."""
        self._client, self._run_files = client, run_files
        self.server: ServerDescription | None = None
        self.embeddings: EmbeddingDescription | None = None
        self._checking: asyncio.Task[RequestError | None] | None = None
        self._probed_at: float | None = None  # None since a failure

    async def check(self) -> None:
        """Raise if the server is not well. Callers that come at the same time share one check."""
        if failure := await asyncio.shield(self._start_check()):
            raise Unavailable(str(failure))

    def refresh_if_old(self) -> None:
        """In the background, in case Triton came back with another model."""
        if not self._run_files and self._probe_age() > _DESCRIPTION_REUSE_SECONDS:
            self._start_check()

    def _probe_age(self) -> float:
        return math.inf if self._probed_at is None else time.monotonic() - self._probed_at

    def _start_check(self) -> "asyncio.Task[RequestError | None]":
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._failure())
        return self._checking

    async def _failure(self) -> RequestError | None:
        """Returned and not raised, because a check in the background has nobody to raise it to."""
        try:
            await asyncio.wait_for(self._ask(), _PATIENCE_SECONDS)
        except asyncio.TimeoutError:
            failure = Unavailable(f"Triton at {self._client.url} did not answer within {_PATIENCE_SECONDS:.0f} s")
        except RequestError as error:
            failure = Unavailable(str(error))
        else:
            return None
        self._probed_at = None
        return failure

    async def _ask(self) -> None:
        await self._client.check_ready()
        if self._run_files:
            shared_memory.check_free(shared_memory.free_bytes())
            for stub in STUBS:
                if time.time() - self._run_files.last_beat(stub) > _PATIENCE_SECONDS:
                    raise Unavailable(f"The Python stub of {stub} gave no sign of life for {_PATIENCE_SECONDS:.0f} s")
        if self._probed_at is None or (not self._run_files and self._probe_age() > _PROBE_REUSE_SECONDS):
            self.server, self.embeddings = await self._client.probe()
            self._probed_at = time.monotonic()
