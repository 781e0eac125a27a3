"""Which tokens go into the next step.

Every request that is generating gets its one token. Prompts share a budget, in order of arrival, so that a
long one is spread over many steps. Blocks are taken as tokens come. When none is left, the newest request
gives its own up and waits, so the oldest always gets on: the cache holds at least one full context.
"""

from collections import deque

from triton_tally.engines.paged.blocks import BlockPool, Table
from triton_tally.engines.paged.sequence import Sequence

PROMPT_BUDGET = 192  # prompt tokens in a step: what the streams in the same step have to wait for

Plan = list[tuple[Sequence, int]]  # each request with its number of tokens


class Scheduler:
    def __init__(self, pool: BlockPool, batch_size: int) -> None:
        self._pool = pool
        self._batch_size = batch_size
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # the oldest first

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._stop(sequence)
        else:
            self._waiting.remove(sequence)

    def plan(self) -> Plan:
        """The next step. It is empty if nothing can be done for now."""
        self._make_room()
        ready = [sequence for sequence in self._running if sequence.is_ready]
        plan = [(sequence, 1) for sequence in ready if sequence.pending == 1]
        kept = self._kept_for_short_prompt()
        budget = PROMPT_BUDGET - kept
        for sequence in ready:
            if sequence.pending > 1 and budget:
                plan.append((sequence, min(sequence.pending, budget)))
                budget -= plan[-1][1]
        budget += kept
        # A request starts no sooner than it can be computed, by when it may find its prompt in the cache.
        while budget and (admitted := self._admit()):
            plan.append((admitted, min(admitted.pending, budget)))
            budget -= plan[-1][1]
        return plan

    def _make_room(self) -> None:
        """Find a place for each running request's newest token, and offer the blocks that have filled."""
        position = 0
        while position < len(self._running):
            sequence = self._running[position]
            if self._pool.grow(sequence.table, len(sequence.ids)):
                self._pool.publish(sequence.table, sequence.ids, sequence.computed)
                position += 1
            else:
                self._waiting.appendleft(self._running[-1])
                self._stop(self._running[-1])

    def _kept_for_short_prompt(self) -> int:
        """Budget that lets a short prompt pass a long one, which still gets half."""
        sequence = self._next()
        return sequence.pending if sequence and sequence.pending <= PROMPT_BUDGET // 2 else 0

    def _next(self) -> Sequence | None:
        if len(self._running) >= self._batch_size:
            return None
        return next((sequence for sequence in self._waiting if sequence.is_ready), None)

    def _admit(self) -> Sequence | None:
        """Start the next in line, if it fits. Nobody passes one that does not, or it might wait for ever."""
        if not (sequence := self._next()):
            return None
        # With a spare block for each of the others, a newcomer is not thrown out again at once.
        spare = len(self._running)
        if not (opened := self._pool.open(sequence.ids, sequence.first_row, spare, sequence.resumes)):
            return None
        sequence.table, sequence.computed = opened
        self._waiting.remove(sequence)
        self._running.append(sequence)
        return sequence

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pool.close(sequence.table, sequence.ids, sequence.computed)
        sequence.table, sequence.computed = Table(), 0
