"""Makes this gateway's reservations. All that wait share one transaction (group commit), so load makes each cheaper."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from triton_tally.gateway.usage.keyring import Keyring
from triton_tally.usage import reservations
from triton_tally.usage.database import Database
from triton_tally.usage.limits import Allowance, Decision, Demand, Refusal, Undecided
from triton_tally.usage.reservations import LEASE, PartEnding
from triton_tally.usage.times import SECOND, now_ms

Answer = tuple[Decision, dict[str, str]]

_MAX_WAIT_SECONDS = 30  # for other requests of the key to end
_POLL_SECONDS = 0.1
_UPKEEP_SECONDS = 1.0
# The pause after a commit grows with the open requests, so that a busy gateway gathers more for the next one.
_GATHER_SECONDS_PER_REQUEST = 0.002
_MAX_GATHER_SECONDS = 0.04
STILL_RESERVED = Refusal(
    "rate_limit_exceeded", "This key's open requests have reserved what is left of its tokens: try again later", SECOND
)


@dataclass
class _Waiter:
    demand: Demand
    answer: "asyncio.Future[Answer]"
    deadline: float


class Reserver:
    """Make it inside a running event loop."""

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database, self._keyring = database, keyring
        self._waiters: list[_Waiter] = []
        self._endings: list[tuple[str, Sequence[PartEnding]]] = []
        self._running: set[str] = set()  # the requests whose leases are renewed
        self._next_upkeep = 0.0
        self._news = asyncio.Event()
        self._closing = False
        self._task = asyncio.create_task(self._run())

    async def reserve(self, demand: Demand) -> Answer:
        """Waits for as long as the decision is `Undecided.WAIT`. After an `Allowance`, `end` has to be called."""
        if self._keyring.away:
            raise self._keyring.away.with_traceback(None)
        waiter = _Waiter(demand, asyncio.get_running_loop().create_future(), time.monotonic() + _MAX_WAIT_SECONDS)
        self._waiters.append(waiter)
        self._news.set()
        try:
            return await waiter.answer
        except asyncio.CancelledError:
            if demand.request_id in self._running:  # it was allowed just as its client left
                self._give_back(demand)
            raise

    def end(self, demand: Demand, parts: Sequence[PartEnding]) -> None:
        self._running.discard(demand.request_id)
        self._endings.append((demand.request_id, parts))
        if demand.key.max_parallel is not None:  # its client's next request may go to another gateway
            self._news.set()

    async def close(self) -> None:
        self._closing = True
        self._news.set()
        await asyncio.wait({self._task}, timeout=1)
        self._task.cancel()

    async def _run(self) -> None:
        while not self._closing:
            with suppress(asyncio.TimeoutError):
                is_busy = self._waiters or self._endings or self._running
                await asyncio.wait_for(self._news.wait(), _POLL_SECONDS if is_busy else None)
            self._news.clear()
            if self._waiters or self._endings or (self._running and time.monotonic() > self._next_upkeep):
                await self._commit()
                await asyncio.sleep(min(_GATHER_SECONDS_PER_REQUEST * len(self._running), _MAX_GATHER_SECONDS))

    async def _commit(self) -> None:
        waiters, self._waiters = [waiter for waiter in self._waiters if not waiter.answer.done()], []
        endings, self._endings = self._endings, []
        demands, now = [waiter.demand for waiter in waiters], time.monotonic()
        renewed = list(self._running) if now > self._next_upkeep else None
        sweeps = renewed is not None and now - self._keyring.reachable_since > LEASE / SECOND
        try:
            answers = await asyncio.to_thread(self._transact, demands, endings, renewed or (), sweeps)
        except Exception as error:
            self._endings[:0] = endings
            for waiter in waiters:
                if not waiter.answer.done():
                    waiter.answer.set_exception(error)
            return
        if renewed is not None:
            self._next_upkeep = now + _UPKEEP_SECONDS
        undecided = [
            waiter for waiter, answer in zip(waiters, answers, strict=True) if not self._answer(waiter, answer)
        ]
        self._waiters[:0] = undecided

    def _transact(
        self,
        demands: Sequence[Demand],
        endings: Sequence[tuple[str, Sequence[PartEnding]]],
        renewed: Sequence[str],
        sweeps: bool,
    ) -> list[Answer]:
        with self._database.writing() as connection:
            now = now_ms()
            reservations.end(connection, endings, now)
            reservations.renew(connection, renewed, now)
            if sweeps:
                reservations.sweep(connection, now)
            return reservations.reserve(connection, demands, now)

    def _answer(self, waiter: _Waiter, answer: Answer) -> bool:
        """Returns whether the waiter is finished, or else has to wait for the next commit."""
        decision, headers = answer
        if waiter.answer.done():  # its client has left
            if isinstance(decision, Allowance):
                self._give_back(waiter.demand)
            return True
        if decision is Undecided.WAIT:
            if time.monotonic() < waiter.deadline:
                return False
            decision = STILL_RESERVED
        if isinstance(decision, Allowance):
            self._running.add(waiter.demand.request_id)
        waiter.answer.set_result((decision, headers))
        return True

    def _give_back(self, demand: Demand) -> None:
        self.end(demand, [PartEnding("unsent")] * demand.parts)
