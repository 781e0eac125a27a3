"""Which sequence goes to the engine next, so that no caller starves the rest.

A caller's first sequence goes at once, and waits inside the engine if the batch is full. Its further ones wait
here, under a dynamic threshold: a caller may hold at most a fixed multiple of the places that stay free. Alone it
takes most of the batch, beside others it takes less, and a newcomer finds a place without anyone being preempted.

Above the callers are accounts. A free place goes to the account that holds least, and within it to the caller that
holds least. Only an account's first sequence may wait inside the engine, and its further ones leave one place free.
A caller that names no account counts as an account of its own.

Scores of long prompts take megabytes, and the engine may make them faster than postprocessing takes them. So
those sequences also wait while too many prompt logprobs are on their way.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import TypeVar

from triton_tally.generate.pacer import LARGE_LOG_PROBS
from triton_tally.generate.requests import Stream

HELD_PER_FREE_PLACE = 8
_LOG_PROBS_ON_THEIR_WAY = 150_000
_BATCH_WITH_A_SPARE_PLACE = 8

Account = str | int
K = TypeVar("K", bound=Hashable)


class FairQueue:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._spare_places = int(batch_size >= _BATCH_WITH_A_SPARE_PLACE)
        # By account and then by caller. At both levels, the one that was served longest ago is first.
        self._waiting: dict[Account, dict[int, deque[Stream]]] = {}
        self._submitted: set[Stream] = set()
        self._held_by_account: Counter[Account] = Counter()  # of the submitted
        self._held_by_caller: Counter[int] = Counter()
        self._scoring: dict[Stream, int] = {}  # the large prompts that the engine is scoring, with their logprobs

    def add(self, stream: Stream) -> None:
        self._line(stream).append(stream)

    def add_first(self, streams: Iterable[Stream]) -> None:
        """Ahead of their caller's other sequences."""
        for stream in reversed(list(streams)):
            self._line(stream).appendleft(stream)

    def pop(self, unsent_log_probs: int) -> Stream | None:
        """The sequence that may go to the engine now."""
        may_score = sum(self._scoring.values()) + unsent_log_probs < _LOG_PROBS_ON_THEIR_WAY
        for account in sorted(self._waiting, key=self._held_by_account.__getitem__):
            if stream := self._next_of(account, may_score):
                self._submit(stream)
                return stream
        return None

    def prompt_done(self, stream: Stream) -> None:
        self._scoring.pop(stream, None)

    def remove(self, stream: Stream) -> None:
        """Free its place, in the engine or in line, if it has one."""
        self.prompt_done(stream)
        if stream in self._submitted:
            self._submitted.remove(stream)
            decrement(self._held_by_account, _account(stream))
            decrement(self._held_by_caller, stream.request.caller)
        elif stream in self._waiting.get(_account(stream), {}).get(stream.request.caller, ()):
            self._leave_line(stream)

    def _line(self, stream: Stream) -> deque[Stream]:
        return self._waiting.setdefault(_account(stream), {}).setdefault(stream.request.caller, deque())

    def _next_of(self, account: Account, may_score: bool) -> Stream | None:
        free = self._batch_size - len(self._submitted)
        if self._held_by_account[account] and free <= self._spare_places:
            return None
        most, held = max(HELD_PER_FREE_PLACE * (free - 1), 0), self._held_by_caller
        firsts = (line[0] for caller, line in self._waiting[account].items() if held[caller] <= most)
        ready = (stream for stream in firsts if may_score or not _large_scores(stream))
        return min(ready, key=lambda stream: held[stream.request.caller], default=None)

    def _submit(self, stream: Stream) -> None:
        account, caller = _account(stream), stream.request.caller
        lines = self._waiting[account] = self._waiting.pop(account)  # both go to the back
        lines[caller] = lines.pop(caller)
        self._leave_line(stream)
        self._submitted.add(stream)
        self._held_by_account[account] += 1
        self._held_by_caller[caller] += 1
        if log_probs := _large_scores(stream):
            self._scoring[stream] = log_probs

    def _leave_line(self, stream: Stream) -> None:
        account, caller = _account(stream), stream.request.caller
        lines = self._waiting[account]
        lines[caller].remove(stream)
        if not lines[caller]:
            del lines[caller]
        if not lines:
            del self._waiting[account]


def decrement(counts: Counter[K], name: K) -> None:
    """A name whose count falls to 0 is forgotten."""
    counts[name] -= 1
    if not counts[name]:
        del counts[name]


def _account(stream: Stream) -> Account:
    return stream.request.account or stream.request.caller


def _large_scores(stream: Stream) -> int:
    """The prompt logprobs that a sequence that has not started will bring, or 0 if they are few."""
    log_probs = stream.output.waiting_log_probs
    return log_probs if log_probs > LARGE_LOG_PROBS else 0
