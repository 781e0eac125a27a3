"""The ledger's soak: each process is killed in turn, and then every record is compared with what its client saw."""

import asyncio
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

import psutil
from rich.progress import track

from scripts.soak.tenants import ACCOUNTS, SMALL_BUDGET, Seen, Tenants
from testbed.postgresql import PostgreSQL
from testbed.serving import DIRECT, LocalServer, wait_for
from triton_tally.bench.load import http_session
from triton_tally.settings import Settings
from triton_tally.usage import keys, reports, tables
from triton_tally.usage.database import Database
from triton_tally.usage.record import Record

Finding = tuple[bool, str]

AT_ONCE = 32
STEP_MS = 2
GATEWAYS = ("gateway", "paused gateway")  # the second dies with frames that were sent to it and not read
VICTIMS = (
    *GATEWAYS,
    *("preprocessing", "tensorrt_llm", "postprocessing", "ensemble_sync", "embeddings", "rerank"),
    *("tritonserver", "tally serve", "everything"),
)
_PAUSE_SECONDS = 0.1
_NOTICE_SECONDS = 3  # that an engine may go on for after its client has gone


async def soak_ledger(rounds: int, on_postgresql: bool) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        postgresql = stack.enter_context(PostgreSQL()) if on_postgresql else None
        url = postgresql.new_database() if postgresql else f"sqlite:///{folder}/usage.sqlite"
        database = Database(Settings(database=url, journal_dir=f"{folder}/audit"))
        with database.writing() as connection:
            secrets = {name: keys.create_key(connection, name, **limits)[1] for name, limits in ACCOUNTS.items()}

        def start(number: int) -> LocalServer:
            flags = ("--engine=replay", f"--replay-step-ms={STEP_MS}", "--max-batch-size=32", "--no-request-log")
            return stack.enter_context(LocalServer(*flags, "--database", url, "--journal-dir", f"{folder}/{number}"))

        servers = [start(number) for number in range(2 if postgresql else 1)]
        async with http_session() as session:
            tenants = Tenants(servers, secrets, session)
            asking = asyncio.gather(*(tenants.keep_asking() for _ in range(AT_ONCE)))
            gateway_kills = await _kill_in_turn(servers, start, rounds, postgresql)
            with suppress(TimeoutError):  # the audit says so
                await asyncio.to_thread(wait_for, lambda: tenants.over_budget > 50, 120)
            tenants.stopping = True
            await asyncio.wait_for(asking, 120)
            await tenants.close()
        await asyncio.sleep(_NOTICE_SECONDS + 2)
        return [*_audit(tenants.seen, database, rounds * len(VICTIMS)), _met_streams(tenants.seen, gateway_kills)]


async def _kill_in_turn(
    servers: list[LocalServer], start: Callable[[int], LocalServer], rounds: int, postgresql: PostgreSQL | None
) -> list[float]:
    """Gives the times at which a gateway was killed. PostgreSQL is away for the middle third of the kills."""
    gateway_kills = []
    draw = random.Random(0)
    victims = [victim for _ in range(rounds) for victim in draw.sample(VICTIMS, len(VICTIMS))]
    for turn, victim in enumerate(track(victims, f"ledger on {'PostgreSQL' if postgresql else 'SQLite'}")):
        if postgresql and turn in (len(victims) // 3, 2 * len(victims) // 3):
            await asyncio.to_thread(postgresql.stop if turn == len(victims) // 3 else postgresql.start)
        await asyncio.sleep(draw.uniform(2, 4))
        server = servers[number := turn % len(servers)]
        restarts, family = server.log.count(" is back"), server.family()
        processes = _processes(server, victim)
        if victim == "paused gateway":
            processes[0].suspend()
            await asyncio.sleep(_PAUSE_SECONDS)
        if victim in GATEWAYS:
            gateway_kills.append(time.time())
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if victim in ("tally serve", "everything"):
            await asyncio.to_thread(psutil.wait_procs, family, 2)
            servers[number] = await asyncio.to_thread(start, number)
        else:
            await asyncio.to_thread(wait_for, partial(_is_back, server, restarts), 120)
    await asyncio.sleep(3)
    return gateway_kills


def _processes(server: LocalServer, victim: str) -> list[psutil.Process]:
    supervisor = psutil.Process(server.process.pid)
    if victim in ("tally serve", "everything"):
        return [supervisor, *(server.family() if victim == "everything" else ())]
    return [server.find(victim.removeprefix("paused "))]


def _is_back(server: LocalServer, earlier_restarts: int) -> bool:
    with suppress(OSError):
        return server.log.count(" is back") > earlier_restarts and DIRECT.open(f"{server.openai}/health").status == 200
    return False


def _audit(seen: dict[str, Seen], database: Database, kills: int) -> Iterator[Finding]:
    records: dict[str, list[Record]] = defaultdict(list)
    with database.reading() as connection:
        for row in connection.execute(tables.records.select().with_only_columns(*tables.RECORD_COLUMNS)).mappings():
            records[row["end_user"]].append(Record(**row))
        totals = {row["account"]: row for row in reports.totals(connection, reports.Query(["account"]))}
        held = len(connection.execute(tables.reservations.select().where(tables.reservations.c.admitted)).all())

    def none_of(users: list[str], text: str) -> Finding:
        examples = [(seen.get(user), records.get(user)) for user in users[:2]]
        return not users, f"{len(users)} {text} {examples or ''}"

    yield none_of([user for user, each in seen.items() if each.tokens and user not in records], "records are missing")
    yield none_of([user for user, found in records.items() if len(found) > 1 or user not in seen], "are doubled")
    pairs = [(user, seen[user], found[0]) for user, found in records.items() if user in seen]
    finished = [pair for pair in pairs if pair[1].usage]
    wrong = [user for user, each, record in finished if not _is_exact(each, record)]
    yield none_of(wrong, f"of {len(finished)} finished requests differ from their usage")
    cut = [pair for pair in pairs if not pair[1].usage]
    wrong = [user for user, each, record in cut if not _is_within_bounds(each, record)]
    yield none_of(wrong, f"of {len(cut)} cut requests are out of bounds")
    outcomes = Counter(record.outcome for _, each, record in cut if not each.left)
    wrong = [user for user, each, record in cut if not each.left and record.outcome not in ("interrupted", "length")]
    yield none_of(wrong, f"of those that {kills} kills cut have a wrong outcome, of {dict(outcomes)}")
    yield outcomes["interrupted"] >= kills, "the kills met open requests"
    summed = Counter[str]()
    for _, _, record in pairs:
        summed[record.account] += record.prompt_tokens + record.completion_tokens
    reported = {account: row["prompt_tokens"] + row["completion_tokens"] for account, row in totals.items()}
    yield reported == summed and summed.keys() == ACCOUNTS.keys(), f"the report equals the records: {reported}"
    spent = summed["small budget"]
    yield 0.95 * SMALL_BUDGET <= spent <= SMALL_BUDGET, f"{spent} of a budget of {SMALL_BUDGET} is spent"
    yield not held, f"{held} reservations still wait for a record"


def _met_streams(seen: dict[str, Seen], kills: list[float]) -> Finding:
    cut = [each for each in seen.values() if each.account != "direct" and each.tokens and not (each.usage or each.left)]
    counts = [sum(each.sent_at < kill < each.ended_at for each in cut) for kill in kills]
    return sum(counts) >= len(kills), f"the kills of a gateway cut {counts} streams after their first token"


def _is_exact(seen: Seen, record: Record) -> bool:
    recorded = record.account, record.outcome, (record.prompt_tokens, record.completion_tokens)
    return recorded == (seen.account, "length", seen.usage) and seen.usage == (len(seen.prompt), seen.tokens)


def _is_within_bounds(seen: Seen, record: Record) -> bool:
    """`replay` makes a token in each step, so the clock bounds what it can have generated."""
    steps = (seen.ended_at + _NOTICE_SECONDS - seen.sent_at) * 1000 / STEP_MS
    prompts = (len(seen.prompt),) if seen.tokens else (0, len(seen.prompt))
    most = seen.n * min(seen.max_tokens, steps)
    return (
        record.account == seen.account
        and record.prompt_tokens in prompts
        and seen.tokens <= record.completion_tokens <= most
    )
