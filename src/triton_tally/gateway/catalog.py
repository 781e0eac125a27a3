"""The models that the server behind the gateway serves, by the names that clients may use."""

import sys
import time
from typing import Any, Literal

from triton_tally.gateway.errors import ApiError
from triton_tally.gateway.health import Health

Role = Literal["model", "embedding_model"]

_TRITON_NAMES: dict[Role, str] = {"model": "ensemble", "embedding_model": "embeddings"}


class Catalog:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._created = int(time.time())

    @property
    def capacity(self) -> int:
        return self._health.server.capacity if self._health.server else sys.maxsize

    async def resolve(self, name: str, *roles: Role) -> str:
        """The full name of the served model that `name` stands for."""
        if found := self._find(name, roles):
            self._health.refresh_if_old()
            return found
        await self._health.check()
        if found := self._find(name, roles):
            return found
        served = " and ".join(filter(None, map(self._full_name, roles)))
        hint = f"use {served}" if served else "start the server with --embedding-model"
        raise ApiError(404, f"The model {name[:200]!r} is not served here: {hint}", "model", "model_not_found")

    async def cards(self) -> list[dict[str, Any]]:
        await self._health.check()
        return [self.card(name) for name in map(self._full_name, _TRITON_NAMES) if name]

    def card(self, full_name: str) -> dict[str, Any]:
        card = {"id": full_name, "object": "model", "created": self._created, "owned_by": "tally"}
        if (server := self._health.server) and full_name == server.model:
            card["max_model_len"] = server.context_length
        return card

    def _full_name(self, role: Role) -> str | None:
        server, embeddings = self._health.server, self._health.embeddings
        if server is None or embeddings is None:
            return None
        return server.model if role == "model" else embeddings.embedding_model

    def _find(self, name: str, roles: tuple[Role, ...]) -> str | None:
        for role in roles:
            full = self._full_name(role)
            if full and name in (full, full.rstrip("/").rpartition("/")[2], _TRITON_NAMES[role]):
                return full
        return None
