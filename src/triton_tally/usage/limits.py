"""Whether a key's limits let a request start, and how many tokens it may spend. Rules only: no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from triton_tally.usage.keys import Key
from triton_tally.usage.times import END_OF_TIME, MINUTE, SECOND, period_around

# Reserving a full context for each sequence saves counting the prompt. It is done while so many times that is free.
_UNCOUNTED_HEADROOM = 4
# A reply without max_tokens gets half of what is free, so that other requests can run beside it, but at least this.
_DEFAULT_REPLY_TOKENS = 4096


@dataclass(frozen=True)
class Demand:
    """What one gateway request could spend."""

    request_id: str
    key: Key
    parts: int  # prompts
    context_length: int
    samples: int = 1  # of each prompt
    max_tokens: int | None = None
    min_tokens: int = 0
    prompt_tokens: Sequence[int] | None = None  # of each part, once they have been counted


@dataclass
class Standing:
    """What a key has used and holds."""

    spent: int = 0  # tokens on record in the budget's period
    held: int = 0  # tokens reserved of the budget
    expected: int = 0  # tokens that requests not yet on record count against `tpm`
    running: int = 0  # requests
    request_times: list[tuple[int, int]] = field(default_factory=list)  # (second, requests) of the last minute
    token_times: list[tuple[int, int]] = field(default_factory=list)  # (second, tokens), also oldest first


@dataclass(frozen=True)
class Allowance:
    tokens: Sequence[int]  # reserved of the budget, for each part; 0 without a budget
    expected: Sequence[int]  # counted against `tpm` until each part's record arrives


@dataclass(frozen=True)
class Refusal:
    code: str  # OpenAI's
    message: str
    retry_ms: int | None  # None: trying again soon will not help


class Undecided(Enum):
    COUNT = "the answer depends on how long the prompts are"
    WAIT = "the answer depends on what other requests, which have reserved tokens, turn out to use"


Decision = Allowance | Refusal | Undecided


def decide(demand: Demand, standing: Standing, now: int) -> Decision:
    key = demand.key
    if key.budget_tokens is not None and standing.spent >= key.budget_tokens:
        return _over_budget(key, standing, None)
    if key.rpm is not None and (excess := _total(standing.request_times) + 1 - key.rpm) > 0:
        message = f"This key may make {key.rpm} requests a minute (rpm), and has made as many"
        return Refusal("rate_limit_exceeded", message, _time_until_free(standing.request_times, excess, now))
    if key.max_parallel is not None and standing.running >= key.max_parallel:
        message = f"This key may have {key.max_parallel} requests open (max_parallel), and has {standing.running}"
        return Refusal("rate_limit_exceeded", message, SECOND)
    if demand.prompt_tokens is None:
        return _decide_uncounted(demand, standing)
    return _decide_counted(demand, demand.prompt_tokens, standing, now)


def rate_limit_headers(key: Key, standing: Standing, now: int) -> dict[str, str]:
    """OpenAI's headers. Those for tokens describe the budget or `tpm`, whichever has less left."""
    limits: dict[str, tuple[int, int, int | None]] = {}  # what remains, the limit, and the time until it is whole
    if key.budget_tokens is not None:
        end = period_around(now, key.budget_period)[1]
        limits["tokens"] = (
            key.budget_tokens - standing.spent,
            key.budget_tokens,
            None if end == END_OF_TIME else end - now,
        )
    for noun, limit, times in (
        ("requests", key.rpm, standing.request_times),
        ("tokens", key.tpm, standing.token_times),
    ):
        if limit is not None and (noun not in limits or limit - _total(times) < limits[noun][0]):
            limits[noun] = limit - _total(times), limit, _time_until_free(times, _total(times), now)
    headers: dict[str, str] = {}
    for noun, (remaining, limit, reset) in limits.items():
        headers |= {f"x-ratelimit-limit-{noun}": str(limit), f"x-ratelimit-remaining-{noun}": str(max(remaining, 0))}
        if reset is not None:
            headers[f"x-ratelimit-reset-{noun}"] = f"{-(-reset // SECOND)}s"
    return headers


def _decide_uncounted(demand: Demand, standing: Standing) -> Decision:
    key, most = demand.key, demand.samples * demand.context_length
    used = standing.spent + standing.held, _total(standing.token_times) + standing.expected
    for limit, taken in zip((key.budget_tokens, key.tpm), used, strict=True):
        if limit is not None and limit - taken < _UNCOUNTED_HEADROOM * demand.parts * most:
            return Undecided.COUNT
    return Allowance([0 if key.budget_tokens is None else most] * demand.parts, [most] * demand.parts)


def _decide_counted(demand: Demand, prompts: Sequence[int], standing: Standing, now: int) -> Decision:
    key, context = demand.key, demand.context_length

    def cost(reply: int) -> list[int]:
        """Each part's tokens, if every sample has `reply`. The ensemble refuses a prompt beyond the context."""
        return [p + demand.samples * min(reply, context - p) if p <= context else 0 for p in prompts]

    longest = context if demand.max_tokens is None else max(demand.max_tokens, 0)
    shortest = min(longest, max(demand.min_tokens, 1))
    tokens, must_wait = [0] * demand.parts, False
    if key.budget_tokens is not None:
        left = key.budget_tokens - standing.spent
        if (needed := sum(cost(shortest))) > left:
            return _over_budget(key, standing, needed)
        sequences, prompt = demand.parts * demand.samples, sum(cost(0))
        if demand.max_tokens is None:
            longest = max(((left - standing.held) // 2 - prompt) // sequences, _DEFAULT_REPLY_TOKENS)
        longest = max(min(longest, (left - prompt) // sequences), shortest)
        tokens = cost(longest)
        must_wait = sum(tokens) > left - standing.held
    expected = cost(shortest if demand.max_tokens is None else longest)
    if key.tpm is not None:
        if (excess := _total(standing.token_times) + sum(expected) - key.tpm) > 0:
            return _over_tpm(key.tpm, standing, sum(expected), excess, now)
        must_wait |= excess + standing.expected > 0
    return Undecided.WAIT if must_wait else Allowance(tokens, expected)


def _over_budget(key: Key, standing: Standing, needed: int | None) -> Refusal:
    period = "in total" if key.budget_period == "total" else f"a {key.budget_period}"
    message = f"This key may spend {key.budget_tokens} tokens {period} (budget_tokens), and has spent {standing.spent}"
    return Refusal("insufficient_quota", f"{message}: the request needs at least {needed}" if needed else message, None)


def _over_tpm(tpm: int, standing: Standing, expected: int, excess: int, now: int) -> Refusal:
    used = _total(standing.token_times)
    message = f"This key may use {tpm} tokens a minute (tpm), has used {used}, and the request counts as {expected}"
    if expected > tpm:
        return Refusal("rate_limit_exceeded", f"{message}: shorten its prompt or lower its max_tokens", None)
    return Refusal("rate_limit_exceeded", message, _time_until_free(standing.token_times, excess, now))


def _total(times: Sequence[tuple[int, int]]) -> int:
    return sum(amount for _, amount in times)


def _time_until_free(times: Sequence[tuple[int, int]], excess: int, now: int) -> int:
    """The milliseconds until `excess` requests or tokens have left the sliding window."""
    for second, amount in times:
        if excess > 0 and (excess := excess - amount) <= 0:
            return second + SECOND + MINUTE - now
    return 0
