"""Holding tokens of a budget for a request, from before it starts until its record arrives.

A reservation is a row for each part of a gateway request whose key has limits. The part's record deletes it in the
transaction that adds to the totals, so spent plus held never understates what a key may have used.

No record comes for a part that no server admitted. So a row is a lease: its gateway renews `running_until` until the
request ends or the gateway crashes, and soon after any gateway that serves the key sweeps the row away. An admitted
part's row stays, because its record may be waiting on the disk of a server that is down.

Whoever changes a key's rows has its lock: see `Database.writing_keys`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import BigInteger, Connection, and_, bindparam, case, delete, func, insert, or_, select, update

from triton_tally.usage import tables
from triton_tally.usage.dialects import ANY_TEXT, add_to
from triton_tally.usage.keys import Key
from triton_tally.usage.limits import Allowance, Decision, Demand, Standing, decide, rate_limit_headers
from triton_tally.usage.record import Record
from triton_tally.usage.times import DAY, MINUTE, SECOND, now_ms, period_around

LEASE = 10 * SECOND
# A part whose first response is an error has nearly always cost nothing. If not, its record comes at once.
_REFUSED_LEASE = SECOND

_held, _recent, _daily = tables.reservations.c, tables.recent.c, tables.daily.c
_now, _key = bindparam("now", type_=BigInteger), bindparam("key", type_=ANY_TEXT)
# Built once, because building a statement takes longer than running it.
_THE_PART = and_(_held.request_id == bindparam("request"), _held.part == bindparam("number"))
_DELETE = delete(tables.reservations).where(_THE_PART)
_MARK_ADMITTED = update(tables.reservations).where(_THE_PART).values(admitted=True)
_END = (
    update(tables.reservations)
    .where(_THE_PART)
    .values(running_until=_now, expected_tokens=bindparam("seen"), admitted=or_(_held.admitted, bindparam("answered")))
)
_HELD = select(
    func.sum(_held.tokens),
    func.sum(case((_held.running_until > _now - MINUTE, _held.expected_tokens))),
    func.count(case((_held.running_until > _now, _held.request_id)).distinct()),
).where(_held.key_id == _key)
_SPENT = select(func.sum(_daily.prompt_tokens + _daily.completion_tokens)).where(
    _daily.key_id == _key, _daily.time >= bindparam("start")
)
_RECENT = (
    select(_recent.time, _recent.requests, _recent.tokens)
    .where(_recent.key_id == _key, _recent.time > _now - MINUTE - SECOND)
    .order_by(_recent.time)
)
_INSERT = insert(tables.reservations)


@dataclass(frozen=True)
class PartEnding:
    """What the gateway knows of a part when its request has ended."""

    state: Literal["unsent", "unrecorded", "refused", "unanswered", "answered"]  # tokenizing leaves no record
    tokens: int = 0  # as far as the gateway saw them
    key_id: str = ""  # of an unrecorded part, whose tokens count against `tpm` all the same


def reserve(connection: Connection, demands: Iterable[Demand], now: int) -> list[tuple[Decision, dict[str, str]]]:
    """Decide on each demand in turn, and hold what is allowed. Each decision comes with its rate-limit headers."""
    standings: dict[str, Standing] = {}
    answers, rows, started = [], [], Counter[str]()
    for demand in demands:
        key = demand.key
        if key.id not in standings:
            standings[key.id] = _standing(connection, key, now)
        standing = standings[key.id]
        if isinstance(decision := decide(demand, standing, now), Allowance):
            standing.held += sum(decision.tokens)
            standing.expected += sum(decision.expected)
            standing.running += 1
            standing.request_times.append((now - now % SECOND, 1))
            started[key.id] += key.rpm is not None
            rows += _rows(demand, decision, now)
        answers.append((decision, rate_limit_headers(key, standing, now)))
    if rows:
        connection.execute(_INSERT, rows)
    _add_recent(connection, now, requests=+started)
    return answers


def end(connection: Connection, endings: Sequence[tuple[str, Sequence[PartEnding]]], now: int) -> None:
    """Stop the leases of requests that have ended at their gateway. Each ending has the request's id."""
    parts = [({"request": request, "number": n}, part) for request, each in endings for n, part in enumerate(each)]
    until = {"refused": now - LEASE + _REFUSED_LEASE, "unanswered": now, "answered": now}
    if finished := [name for name, part in parts if part.state not in until]:
        connection.execute(_DELETE, finished)
    unrecorded = sum((Counter({part.key_id: part.tokens}) for _, part in parts if part.key_id), Counter[str]())
    _add_recent(connection, now, tokens=unrecorded)
    sent = [
        name | {"now": until[part.state], "seen": part.tokens, "answered": part.state == "answered"}
        for name, part in parts
        if part.state in until
    ]
    if sent:
        connection.execute(_END, sent)


def renew(connection: Connection, request_ids: Collection[str], now: int) -> None:
    if request_ids:
        statement = update(tables.reservations).where(_held.request_id == bindparam("request"))
        connection.execute(statement.values(running_until=now + LEASE), [{"request": each} for each in request_ids])


def sweep(connection: Connection, key_ids: Collection[str], now: int) -> None:
    """Free what no record will settle. After an outage, the servers must first be given time to catch up."""
    lapsed = or_(and_(~_held.admitted, _held.running_until < now - LEASE), _held.running_until < now - DAY)
    connection.execute(delete(tables.reservations).where(_held.key_id.in_(key_ids), lapsed))
    connection.execute(delete(tables.recent).where(_recent.key_id.in_(key_ids), _recent.time < now - 2 * MINUTE))


def mark_admitted(connection: Connection, records: Sequence[Record]) -> None:
    connection.execute(_MARK_ADMITTED, [{"request": record.request_id, "number": record.part} for record in records])


def settle(connection: Connection, records: Sequence[Record]) -> None:
    """Release the records' reservations. Call it in the transaction that adds them to the totals."""
    if not records:
        return
    connection.execute(_DELETE, [{"request": record.request_id, "number": record.part} for record in records])
    tokens = Counter[str]()
    for record in records:
        tokens[record.key_id] += record.prompt_tokens + record.completion_tokens
    _add_recent(connection, now_ms(), tokens=tokens)


def spent_tokens(connection: Connection, key: Key, now: int) -> int:
    """The tokens on record in the present period of the key's budget."""
    return int(connection.scalar(_SPENT, {"key": key.id, "start": period_around(now, key.budget_period)[0]}) or 0)


def _standing(connection: Connection, key: Key, now: int) -> Standing:
    values = {"key": key.id, "now": now}
    held, expected, running = (int(number or 0) for number in connection.execute(_HELD, values).one())
    standing = Standing(0 if key.budget_tokens is None else spent_tokens(connection, key, now), held, expected, running)
    if key.rpm is not None or key.tpm is not None:
        seconds = connection.execute(_RECENT, values).all()
        standing.request_times = [(second, requests) for second, requests, _ in seconds]
        standing.token_times = [(second, tokens) for second, _, tokens in seconds]
    return standing


def _rows(demand: Demand, allowance: Allowance, now: int) -> list[dict[str, object]]:
    shared = {"request_id": demand.request_id, "key_id": demand.key.id, "running_until": now + LEASE, "admitted": False}
    parts = enumerate(zip(allowance.tokens, allowance.expected, strict=True))
    return [
        shared | {"part": part, "tokens": tokens, "expected_tokens": expected} for part, (tokens, expected) in parts
    ]


def _add_recent(connection: Connection, now: int, **amounts: Counter[str]) -> None:
    """`amounts` has `requests` or `tokens`, by key."""
    blank = {"time": now - now % SECOND, "requests": 0, "tokens": 0}
    rows = [blank | {"key_id": key, name: amount} for name, by_key in amounts.items() for key, amount in by_key.items()]
    add_to(connection, tables.recent, rows)
