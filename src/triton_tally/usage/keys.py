"""API keys. The database has only the digest of each one's secret."""

import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs
from sqlalchemy import Connection, func, insert, select, update

from triton_tally.protocol.billing import digest_of
from triton_tally.runtime import atomic
from triton_tally.usage import tables
from triton_tally.usage.database import Database
from triton_tally.usage.times import now_ms

REFRESH_SECONDS = 0.25
"""While the database can be reached, a gateway's copy of the keys is at most this old when it checks a request."""

SERVER_REFRESH_SECONDS = 0.5
"""A server learns this soon of its first key, and tells the gateways that do not share its database."""


class Key(Struct, frozen=True, kw_only=True):
    id: str  # public: records and lists show it
    digest: str
    account: str
    admin: bool = False
    budget_tokens: int | None = None
    budget_period: str = "total"
    rpm: int | None = None
    tpm: int | None = None
    max_parallel: int | None = None
    models: tuple[str, ...] = ()  # empty allows all
    created: int = 0
    expires: int | None = None
    revoked: int | None = None

    @property
    def has_limits(self) -> bool:
        return any(limit is not None for limit in (self.budget_tokens, self.rpm, self.tpm, self.max_parallel))

    def status(self, now: int) -> str:
        if self.revoked is not None:
            return "revoked"
        return "expired" if self.expires is not None and now >= self.expires else "active"


def create_key(connection: Connection, account: str, **options: Any) -> tuple[Key, str]:
    """The key, and its secret. `options` are further fields of `Key`."""
    secret = f"sk-tally-{secrets.token_hex(32)}"
    key_id = f"key_{secrets.token_hex(6)}"
    created = max(now_ms(), _last_reset(connection) + 1)  # whatever this machine's clock says
    key = Key(id=key_id, digest=digest_of(secret.encode()), account=account, created=created, **options)
    connection.execute(insert(tables.keys), structs.asdict(key) | {"models": json.dumps(key.models)})
    return key, secret


def revoke_key(connection: Connection, key_id: str) -> bool:
    """Whether there is such a key. Its row stays, so the gateway goes on demanding keys after the last is revoked."""
    revoked = func.coalesce(tables.keys.c.revoked, now_ms())
    return bool(
        connection.execute(update(tables.keys).where(tables.keys.c.id == key_id).values(revoked=revoked)).rowcount
    )


def all_keys(connection: Connection) -> list[Key]:
    rows = connection.execute(select(tables.keys).order_by(tables.keys.c.created, tables.keys.c.id)).mappings()
    return [Key(**{**row, "models": tuple(json.loads(row["models"]))}) for row in rows]


def reset_keys(connection: Connection, remembered: Iterable[Key]) -> None:
    """Revoke every key, and let gateways serve without one. `remembered` are keys that the database may have lost."""
    time = max(now_ms(), _last_reset(connection) + 1, *(key.created for key in (*all_keys(connection), *remembered)))
    connection.execute(update(tables.keys).where(tables.keys.c.revoked.is_(None)).values(revoked=time))
    connection.execute(insert(tables.key_resets), {"time": time})


class KeyCopy:
    """This machine's copy of the keys since the last reset, in memory and on disk.

    By it the keys hold while the database is away, and a database that has lost them does not open the gateway.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._file = database, database.folder / "keys.json"
        self._version: tuple[Any, ...] | None = None
        self.by_digest: dict[str, Key] | None = None  # None while they are unknown
        self.are_lost = False  # the database has neither these keys nor a later reset
        with suppress(OSError, msgspec.DecodeError):
            # An empty copy proves nothing, since the first key may have been made while this machine was off.
            self.by_digest = msgspec.json.decode(self._file.read_bytes(), type=dict[str, Key]) or None

    def refresh(self) -> None:
        with self._database.reading() as connection:
            if (version := tuple(connection.execute(_VERSION).one())) == self._version:
                return
            reset = _last_reset(connection)
            found = {key.digest: key for key in all_keys(connection) if key.created > reset or key.revoked is None}
        self.are_lost = not found and any(key.created > reset for key in (self.by_digest or {}).values())
        if not self.are_lost:
            self.by_digest = found
            try:
                atomic.write(self._file, msgspec.json.encode(found))
            except OSError:
                with suppress(OSError):  # an old copy might let a revoked key in
                    self._file.unlink()
        self._version = version


_LAST_RESET = select(func.coalesce(func.max(tables.key_resets.c.time), -1))
# Keys are only made and revoked, so this differs whenever they do.
_VERSION = select(
    func.count(), func.count(tables.keys.c.revoked), func.max(tables.keys.c.created), _LAST_RESET.scalar_subquery()
)


def _last_reset(connection: Connection) -> int:
    return int(connection.execute(_LAST_RESET).scalar_one())
