"""Each key's last minute at this gateway, all workers together. The rate limits go by it while the database is away."""

from collections import Counter, defaultdict

from triton_tally.usage.limits import Allowance, Decision, Demand, Standing, decide, rate_limit_headers
from triton_tally.usage.times import MINUTE, SECOND


class LocalLimits:
    """It is told of every request, so that an outage does not begin with a fresh minute."""

    def __init__(self) -> None:
        self._running, self._expected = Counter[str](), Counter[str]()
        self._requests: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._tokens: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def reserve(self, demand: Demand, now: int) -> tuple[Decision, dict[str, str]]:
        """Decides and starts in one call, so that no other worker comes between. It gives the rate-limit headers."""
        if isinstance(decision := decide(demand, self._standing(demand.key.id, now), now), Allowance):
            self.start(demand, decision, now)
        return decision, rate_limit_headers(demand.key, self._standing(demand.key.id, now), now)

    def start(self, demand: Demand, allowance: Allowance, now: int) -> None:
        self._running[demand.key.id] += 1
        self._expected[demand.key.id] += sum(allowance.expected)
        _add(self._requests[demand.key.id], 1, now)

    def end(self, demand: Demand, allowance: Allowance, tokens: int, now: int) -> None:
        self._running[demand.key.id] -= 1
        self._expected[demand.key.id] -= sum(allowance.expected)
        _add(self._tokens[demand.key.id], tokens, now)

    def _standing(self, key_id: str, now: int) -> Standing:
        requests, tokens = (_last_minute(times[key_id], now) for times in (self._requests, self._tokens))
        return Standing(0, 0, self._expected[key_id], self._running[key_id], requests, tokens)


def _add(times: list[tuple[int, int]], amount: int, now: int) -> None:
    second = now - now % SECOND
    if times and times[-1][0] == second:
        times[-1] = second, times[-1][1] + amount
    else:
        times[:] = [*_last_minute(times, now), (second, amount)]


def _last_minute(times: list[tuple[int, int]], now: int) -> list[tuple[int, int]]:
    return [entry for entry in times if entry[0] > now - MINUTE - SECOND]
