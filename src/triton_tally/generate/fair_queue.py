"""Which sequence goes to the engine next, so that no caller starves the rest.

A caller's first sequence goes at once, and waits inside the engine if the batch is full. Its further ones wait
here, under a dynamic threshold: a caller may hold at most a fixed multiple of the places that stay free. Alone it
takes most of the batch, beside others it takes less, and a newcomer finds a place without anyone being preempted.

Above the callers are accounts. A free place goes to the account that holds least, and within it to the lowest
`priority`, and then to the caller that holds least. Only an account's first sequence may wait inside the engine, and
its further ones leave one place free. All callers that name no account are one account, which may
take that place too on a server that has no others. There its callers wait inside the engine, which keeps the batch
full, until some request has given a `priority`: the engine knows none.

Scores of long prompts take megabytes, and the engine may make them faster than postprocessing takes them. So
those sequences also wait while too many prompt logprobs are on their way. Likewise, a sequence with very many
logprobs for each token waits while those that have started could hold `max_open_logprobs`.
"""

from bisect import insort_left, insort_right
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import TypeVar

from triton_tally.generate.output_state import LARGE_LOG_PROBS
from triton_tally.generate.requests import OpenSequence
from triton_tally.runtime.tasks import HELD_PER_FREE_PLACE

_LOG_PROBS_ON_THEIR_WAY = 150_000
_BATCH_WITH_A_SPARE_PLACE = 8

K = TypeVar("K", bound=Hashable)


class FairQueue:
    def __init__(self, batch_size: int, max_open_log_probs: int) -> None:
        self._batch_size, self._max_open_log_probs = batch_size, max_open_log_probs
        self.has_accounts = False  # whether the server has keys, or a request has named an account
        self._has_priorities = False
        self._spare_places = int(batch_size >= _BATCH_WITH_A_SPARE_PLACE)
        # By account and then by caller. At both levels, the one that was served longest ago is first.
        self._waiting: dict[str, dict[int, deque[OpenSequence]]] = {}
        self._submitted: set[OpenSequence] = set()
        self._held_by_account: Counter[str] = Counter()  # of the submitted
        self._held_by_caller: Counter[int] = Counter()
        self._scoring: dict[OpenSequence, int] = {}  # the large prompts that the engine is scoring, with their logprobs
        self._wide: dict[OpenSequence, int] = {}  # from their start to their last chunk, with their `wide_log_probs`

    def add(self, sequence: OpenSequence) -> None:
        self._has_priorities |= bool(_priority(sequence))
        insort_right(self._line(sequence), sequence, key=_priority)

    def add_first(self, sequences: Iterable[OpenSequence]) -> None:
        """Ahead of their caller's other sequences of the same priority."""
        for sequence in reversed(list(sequences)):
            insort_left(self._line(sequence), sequence, key=_priority)

    def pop(self) -> OpenSequence | None:
        """The sequence that may go to the engine now."""
        for account in sorted(self._waiting, key=self._held_by_account.__getitem__):
            if sequence := self._next_of(account):
                self._submit(sequence)
                return sequence
        return None

    def prompt_done(self, sequence: OpenSequence) -> None:
        self._scoring.pop(sequence, None)

    def delivered(self, sequence: OpenSequence) -> None:
        self._wide.pop(sequence, None)

    def remove(self, sequence: OpenSequence) -> None:
        """Free its place, in the engine or in line, if it has one."""
        self.prompt_done(sequence)
        if sequence in self._submitted:
            self._submitted.remove(sequence)
            decrement(self._held_by_account, sequence.request.account)
            decrement(self._held_by_caller, sequence.request.caller)
        elif sequence in self._waiting.get(sequence.request.account, {}).get(sequence.request.caller, ()):
            self._leave_line(sequence)

    def _line(self, sequence: OpenSequence) -> deque[OpenSequence]:
        return self._waiting.setdefault(sequence.request.account, {}).setdefault(sequence.request.caller, deque())

    def _next_of(self, account: str) -> OpenSequence | None:
        free = self._batch_size - len(self._submitted)
        spare = self._spare_places if self.has_accounts else 0
        if (self.has_accounts or self._has_priorities) and self._held_by_account[account] and free <= spare:
            return None
        most, held = max(HELD_PER_FREE_PLACE * (free - 1), 0), self._held_by_caller
        firsts = (line[0] for caller, line in self._waiting[account].items() if held[caller] <= most)
        ready = (sequence for sequence in firsts if self._has_memory_for(sequence))
        return min(ready, key=lambda sequence: (_priority(sequence), held[sequence.request.caller]), default=None)

    def _has_memory_for(self, sequence: OpenSequence) -> bool:
        """Its own size does not count, so that small sequences cannot keep a large one waiting."""
        if sequence.output.job.request.wide_log_probs and sum(self._wide.values()) >= self._max_open_log_probs:
            return False
        return not _large_scores(sequence) or self._may_score(sequence)

    def _may_score(self, sequence: OpenSequence) -> bool:
        """Each delivery has a backlog of its own, so a gateway that does not read holds up nobody else."""
        return sum(self._scoring.values()) + sequence.request.delivery.unsent_log_probs < _LOG_PROBS_ON_THEIR_WAY

    def _submit(self, sequence: OpenSequence) -> None:
        account, caller = sequence.request.account, sequence.request.caller
        lines = self._waiting[account] = self._waiting.pop(account)  # both go to the back
        lines[caller] = lines.pop(caller)
        self._leave_line(sequence)
        self._submitted.add(sequence)
        self._held_by_account[account] += 1
        self._held_by_caller[caller] += 1
        if log_probs := _large_scores(sequence):
            self._scoring[sequence] = log_probs
        if log_probs := sequence.output.job.request.wide_log_probs:
            self._wide[sequence] = log_probs

    def _leave_line(self, sequence: OpenSequence) -> None:
        account, caller = sequence.request.account, sequence.request.caller
        lines = self._waiting[account]
        lines[caller].remove(sequence)
        if not lines[caller]:
            del lines[caller]
        if not lines:
            del self._waiting[account]


def decrement(counts: Counter[K], name: K) -> None:
    """A name whose count falls to 0 is forgotten."""
    counts[name] -= 1
    if not counts[name]:
        del counts[name]


def _priority(sequence: OpenSequence) -> int:
    return sequence.request.priority


def _large_scores(sequence: OpenSequence) -> int:
    """For a sequence that has not started: the prompt logprobs that it will bring, or 0 if they are few."""
    log_probs = sequence.output.waiting_log_probs
    return log_probs if log_probs > LARGE_LOG_PROBS else 0
