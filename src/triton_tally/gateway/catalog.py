"""What the server behind the gateway serves, and whether it is well."""

import asyncio
import time
from typing import Any, Literal

from triton_tally.client import Client
from triton_tally.gateway.errors import ApiError
from triton_tally.protocol.errors import RequestError, Unavailable

Role = Literal["model", "embedding_model"]

_TRITON_NAMES: dict[Role, str] = {"model": "ensemble", "embedding_model": "embeddings"}
_PROBE_SECONDS = 5.0
_FRESH_SECONDS = 10.0


class Catalog:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._description: dict[str, Any] = {}
        self._probing: asyncio.Task[RequestError | None] | None = None
        self._probed_at = 0.0
        self._created = int(time.time())

    async def probe(self) -> dict[str, Any]:
        """Ask the server now. Callers that come at the same time share one probe."""
        if failure := await asyncio.shield(self._refresh()):
            raise Unavailable(str(failure))
        return self._description

    async def resolve(self, name: str, *roles: Role) -> str:
        """The full name of the served model that `name` stands for."""
        if found := self._find(name, roles):
            if time.monotonic() - self._probed_at > _FRESH_SECONDS:
                self._refresh()  # in the background, in case Triton came back with another model
            return found
        await self.probe()
        if found := self._find(name, roles):
            return found
        served = " and ".join(self._description[role] for role in roles if self._description[role])
        hint = f"use {served}" if served else "start the server with --embedding-model"
        raise ApiError(404, f"The model {name[:200]!r} is not served here: {hint}", "model", "model_not_found")

    async def cards(self) -> list[dict[str, Any]]:
        description = await self.probe()
        return [self.card(description[role]) for role in _TRITON_NAMES if description[role]]

    def card(self, full_name: str) -> dict[str, Any]:
        card = {"id": full_name, "object": "model", "created": self._created, "owned_by": "tally"}
        if full_name == self._description["model"]:
            card["max_model_len"] = self._description["context_length"]
        return card

    def _find(self, name: str, roles: tuple[Role, ...]) -> str | None:
        for role in roles:
            full = self._description.get(role)
            if full and name in (full, full.rstrip("/").rpartition("/")[2], _TRITON_NAMES[role]):
                return full
        return None

    def _refresh(self) -> "asyncio.Task[RequestError | None]":
        if self._probing is None or self._probing.done():
            self._probed_at = time.monotonic()
            self._probing = asyncio.create_task(self._ask())
        return self._probing

    async def _ask(self) -> RequestError | None:
        """Returns its failure, because a refresh in the background has nobody to raise it to."""
        try:
            self._description = await asyncio.wait_for(self._client.probe(), _PROBE_SECONDS)
        except asyncio.TimeoutError:
            return Unavailable(f"Triton at {self._client.url} did not answer within {_PROBE_SECONDS:.0f} s")
        except RequestError as error:
            return error
        return None
