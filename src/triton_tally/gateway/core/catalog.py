"""The models and adapters that the server behind the gateway serves, by the names that clients may use."""

import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from triton_tally.gateway.upstream.discovery import Target, spellings
from triton_tally.gateway.upstream.health import Health
from triton_tally.protocol.errors import UnknownModel
from triton_tally.protocol.model_names import EMBEDDINGS

Card = dict[str, Any]
Visible = Callable[[str], bool]
"""Whether the client may be told of a model, by its name."""


class Catalog:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._created = int(time.time())

    async def language_model(self, name: str, visible: Visible) -> Target:
        target = self._health.inventory.find(name)
        if target and await self._health.still_serves(target.ensemble):
            return target
        await self._health.refresh()
        inventory = self._health.inventory
        if target := inventory.find(name):
            return target
        raise inventory.unknown(name, [target.name for target in inventory.targets() if visible(target.name)])

    async def embedding_model(self, name: str, visible: Visible) -> str:
        """The full name of the model that `name` stands for."""
        if not (self._is_embedding_model(name) and await self._health.still_serves(EMBEDDINGS)):
            await self._health.refresh()
        if (full_name := self._embedding_name) is None and not self._health.inventory.failures:
            message = f"The model {name[:200]!r} is not served here: start the server with --embedding-model"
            raise UnknownModel(message, "model")
        if not (full_name and self._is_embedding_model(name)):
            raise self._health.inventory.unknown(name, [full_name] if full_name and visible(full_name) else [])
        return full_name

    async def cards(self, visible: Visible) -> list[Card]:
        await self._health.refresh()
        inventory = self._health.inventory
        cards = list(map(self._target_card, inventory.targets()))
        cards += [self._card(self._embedding_name)] if self._embedding_name else []
        if not cards and inventory.failures:
            raise inventory.unknown("", [])
        return [card for card in cards if visible(card["id"])]

    async def card(self, name: str, visible: Visible) -> Card:
        served = [card["id"] for card in await self.cards(visible)]
        if target := self._health.inventory.find(name):
            return self._target_card(target)
        if self._embedding_name and self._is_embedding_model(name):
            return self._card(self._embedding_name)
        raise self._health.inventory.unknown(name, served)

    @property
    def _embedding_name(self) -> str | None:
        embeddings = self._health.inventory.embeddings
        return embeddings.embedding_model if embeddings else None

    def _is_embedding_model(self, name: str) -> bool:
        return self._embedding_name is not None and name in (EMBEDDINGS, *spellings(self._embedding_name))

    def _target_card(self, target: Target) -> Card:
        server = target.description
        card = self._card(target.name) | {"max_model_len": server.context_length}
        if error := server.quantization_error:
            card |= {"quantization": server.precision, "quantization_error": asdict(error)}
        return card | {"parent": server.public_name} if target.adapter else card

    def _card(self, name: str) -> Card:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "tally"}
