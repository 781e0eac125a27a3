"""Access by stored keys: their accounts, models and limits."""

import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import Request

from triton_tally.gateway.core.access import Access, add_billing_inputs, keys_of, wrong_key
from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.gateway import gateway_of
from triton_tally.gateway.core.plan import Exchange, RetrievalPlan
from triton_tally.gateway.core.request_id import response_headers
from triton_tally.gateway.usage.demands import counted, demand_of, endings_of, tokens_of
from triton_tally.gateway.usage.keyring import Keyring
from triton_tally.gateway.usage.local_limits import LocalLimits
from triton_tally.gateway.usage.reader import Reader
from triton_tally.gateway.usage.reserver import STILL_RESERVED, Reserver
from triton_tally.gateway.usage.routes import usage_api
from triton_tally.gateway.workers import Shared
from triton_tally.protocol.billing import Grant, digest_of
from triton_tally.protocol.errors import Unavailable
from triton_tally.settings import Settings
from triton_tally.usage.database import Database, DatabaseAway
from triton_tally.usage.keys import Key
from triton_tally.usage.limits import Allowance, Decision, Demand, Refusal, Undecided
from triton_tally.usage.times import SECOND, now_ms


class StoredKeyAccess(Access):
    """Make it inside a running event loop. A request's stored key, if it has one, is `request.state.key`."""

    def __init__(self, api_key: str, settings: Settings) -> None:
        super().__init__(api_key, settings)
        database = Database(settings, durable=False)
        database.check()
        self._database_id = database.last_identity
        self._keyring = Keyring(database)
        self._reserver = Reserver(database, self._keyring)
        self._local = Shared(LocalLimits)
        self._reader = Reader(database, sees_all_requests=settings.gateway_workers == 1)
        self.api = usage_api(self._reader)

    async def check(self, request: Request) -> None:
        request.state.key = None
        if self._has_flag_key(request):
            return
        if not (stored := await self._keyring.keys()):
            await super().check(request)
            return
        now = now_ms()
        if not (known := [key for secret in keys_of(request) if (key := stored.get(digest_of(secret)))]):
            raise wrong_key()
        request.state.key = key = min(known, key=lambda key: key.status(now) != "active")
        if (status := key.status(now)) != "active":
            raise ApiError(401, f"The API key {key.id} is {status}", code="invalid_api_key")

    def may_use(self, request: Request, model: str) -> bool:
        if not ((key := request.state.key) and key.models):
            return True
        inventory = gateway_of(request).health.inventory
        if model in map(inventory.retrieval_name, filter(None, map(inventory.find_retrieval, key.models))):
            return True
        return any((target := inventory.find(name)) and target.name == model for name in key.models)

    def check_model(self, request: Request, model: str, typed: str) -> None:
        if not self.may_use(request, model):
            message = f"This key may use only {', '.join(request.state.key.models)} (models), got {typed}"
            raise ApiError(403, message, "model", "model_not_allowed")

    @asynccontextmanager
    async def admitted(self, exchange: Exchange) -> AsyncIterator[None]:
        key = exchange.request.state.key
        self.check_model(exchange.request, exchange.model, exchange.plan.model)
        async with AsyncExitStack() as stack:
            stack.callback(self._reader.note_request)
            if key:
                self._check_recorded(exchange)
                allowance = await self._reserve(exchange, key, stack) if key.has_limits else None
                add_billing_inputs(exchange, _grants(key, len(exchange.plan.prompts), allowance), key.account)
                _salt_cache(exchange, key.account)
            else:
                await stack.enter_async_context(super().admitted(exchange))
            yield

    async def close(self) -> None:
        self._keyring.close()
        await self._reserver.close()

    def _check_recorded(self, exchange: Exchange) -> None:
        plan, inventory = exchange.plan, gateway_of(exchange.request).health.inventory
        retrieval = inventory.retrieval.get(plan.served_as) if isinstance(plan, RetrievalPlan) else None
        server = exchange.target.description if exchange.target else retrieval
        if server is None or server.usage_database != self._database_id:
            raise Unavailable(
                f"{exchange.model} does not record into this gateway's usage database, so the key cannot be billed: "
                "give the server and the gateway the same --database"
            )

    async def _reserve(self, exchange: Exchange, key: Key, stack: AsyncExitStack) -> Allowance | None:
        """Gives None if the database holds no reservation for the request."""
        demand = await demand_of(exchange, key)
        if not demand.key.has_limits:
            return None
        decision, headers, is_held = await self._decide(demand)
        if decision is Undecided.COUNT:
            decision, headers, is_held = await self._decide(demand := await counted(exchange, demand))
        if isinstance(decision, Allowance):
            stack.callback(lambda: self._local.tell(LocalLimits.end, demand, decision, tokens_of(exchange), now_ms()))
        response_headers(exchange.request.scope).update(headers)
        if not isinstance(decision, Allowance):
            raise _too_many(decision if isinstance(decision, Refusal) else STILL_RESERVED)
        if not is_held:
            return None
        stack.callback(lambda: self._reserver.end(demand, endings_of(exchange)))
        return decision

    async def _decide(self, demand: Demand) -> tuple[Decision, dict[str, str], bool]:
        """With the rate-limit headers, and whether the database decided. If it is away, this gateway decides."""
        try:
            decision, headers = await self._reserver.reserve(demand)
        except DatabaseAway:
            if demand.key.budget_tokens is not None:
                raise Unavailable("This key's budget cannot be checked while the usage database is away") from None
            return *self._local.ask(LocalLimits.reserve, demand, now_ms()), False
        if isinstance(decision, Allowance):
            self._local.tell(LocalLimits.start, demand, decision, now_ms())
        return decision, headers, True


def _grants(key: Key, parts: int, allowance: Allowance | None) -> list[Grant]:
    caps = allowance.tokens if allowance and key.budget_tokens is not None else [None] * parts
    return [Grant(key.id, part, parts, allowance is not None, cap) for part, cap in enumerate(caps)]


def _salt_cache(exchange: Exchange, account: str) -> None:
    """A client's own salt can divide its account's cache further, and never reaches another account's."""
    for inputs in exchange.plan.prompts if exchange.target else ():
        salt = json.dumps([account, inputs.get("cache_salt") or ""])
        inputs["cache_salt"] = hashlib.sha256(salt.encode()).hexdigest()


def _too_many(refusal: Refusal) -> ApiError:
    error = ApiError(429, refusal.message, code=refusal.code)
    if refusal.retry_ms is None:
        error.headers = {"x-should-retry": "false"}
    else:
        error.headers = {"retry-after": str(max(-(-refusal.retry_ms // SECOND), 1))}
    return error
