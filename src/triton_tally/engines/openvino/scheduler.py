"""Which tokens go into the next step.

Every request that is generating gets its one token. Prompts share a budget, in order of arrival, so that a
long one is spread over many steps. Blocks are taken as tokens come. When none is left, the newest request
gives its own up and waits, so the oldest always gets on: the cache holds at least one full context.
"""

from collections import deque

from triton_tally.engines.openvino.blocks import BlockPool, Table
from triton_tally.engines.openvino.generation import Generation

PROMPT_BUDGET = 192  # prompt tokens in a step: what the streams in the same step have to wait for

Plan = list[tuple[Generation, int]]  # each request with its number of tokens


class Scheduler:
    def __init__(self, pool: BlockPool, batch_size: int) -> None:
        self._pool = pool
        self._batch_size = batch_size
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []  # the oldest first

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)

    def remove(self, generation: Generation) -> None:
        if generation in self._running:
            self._stop(generation)
        else:
            self._waiting.remove(generation)

    def plan(self) -> Plan:
        """The next step. It is empty if nothing can be done for now."""
        self._make_room()
        ready = [generation for generation in self._running if generation.is_ready]
        plan = [(generation, 1) for generation in ready if generation.pending == 1]
        kept = self._kept_for_short_prompt()
        budget = PROMPT_BUDGET - kept
        for generation in ready:
            if generation.pending > 1 and budget:
                plan.append((generation, min(generation.pending, budget)))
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
            generation = self._running[position]
            if self._pool.grow(generation.table, len(generation.ids)):
                self._pool.publish(generation.table, generation.ids, generation.computed)
                position += 1
            else:
                self._waiting.appendleft(self._running[-1])
                self._stop(self._running[-1])

    def _kept_for_short_prompt(self) -> int:
        """Budget that lets a short prompt pass a long one, which still gets half."""
        generation = self._next()
        return generation.pending if generation and generation.pending <= PROMPT_BUDGET // 2 else 0

    def _next(self) -> Generation | None:
        if len(self._running) >= self._batch_size:
            return None
        return next((generation for generation in self._waiting if generation.is_ready), None)

    def _admit(self) -> Generation | None:
        """Start the next in line, if it fits. Nobody passes one that does not, or it might wait for ever."""
        if not (generation := self._next()):
            return None
        # With a spare block for each of the others, a newcomer is not thrown out again at once.
        spare = len(self._running)
        if not (opened := self._pool.open(generation.ids, generation.first_row, spare, generation.resumes)):
            return None
        generation.table, generation.computed = opened
        self._waiting.remove(generation)
        self._running.append(generation)
        return generation

    def _stop(self, generation: Generation) -> None:
        self._running.remove(generation)
        self._pool.close(generation.table, generation.ids, generation.computed)
        generation.table, generation.computed = Table(), 0
