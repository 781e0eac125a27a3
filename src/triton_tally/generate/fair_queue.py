"""Which sequence goes to the engine next, so that no caller starves the rest.

A caller's first sequence goes at once, and waits inside the engine if the batch is full. Its further ones wait
here, under a dynamic threshold: a caller may hold at most a fixed multiple of the places that stay free. Alone it
takes most of the batch, beside others it takes less, and a newcomer finds a place without anyone being preempted.

Scores of long prompts take megabytes, and the engine may make them faster than postprocessing takes them. So
those sequences also wait while too many prompt logprobs are on their way.
"""

from collections import Counter, deque
from collections.abc import Iterable

from triton_tally.generate.pacer import LARGE_LOG_PROBS
from triton_tally.generate.requests import Stream

_HELD_PER_FREE_PLACE = 8
_LOG_PROBS_ON_THEIR_WAY = 150_000


class FairQueue:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._waiting: dict[int, deque[Stream]] = {}  # by caller, the one that was served longest ago first
        self._submitted: set[Stream] = set()
        self._held: Counter[int] = Counter()  # of the submitted, by caller
        self._scoring: dict[Stream, int] = {}  # the large prompts that the engine is scoring, with their logprobs

    def add(self, stream: Stream) -> None:
        self._waiting.setdefault(_caller(stream), deque()).append(stream)

    def add_first(self, streams: Iterable[Stream]) -> None:
        """Ahead of their caller's other sequences."""
        for stream in reversed(list(streams)):
            self._waiting.setdefault(_caller(stream), deque()).appendleft(stream)

    def pop(self, unsent_log_probs: int) -> Stream | None:
        """The sequence that may go to the engine now: the next of the caller that holds least."""
        may_score = sum(self._scoring.values()) + unsent_log_probs < _LOG_PROBS_ON_THEIR_WAY
        most = max(_HELD_PER_FREE_PLACE * (self._batch_size - len(self._submitted) - 1), 0)
        callers = (
            caller
            for caller, line in self._waiting.items()
            if self._held[caller] <= most and (may_score or not _large_scores(line[0]))
        )
        if (caller := min(callers, key=self._held.__getitem__, default=None)) is None:
            return None
        line = self._waiting.pop(caller)
        stream = line.popleft()
        if line:
            self._waiting[caller] = line
        self._submitted.add(stream)
        self._held[caller] += 1
        if log_probs := _large_scores(stream):
            self._scoring[stream] = log_probs
        return stream

    def prompt_done(self, stream: Stream) -> None:
        self._scoring.pop(stream, None)

    def remove(self, stream: Stream) -> None:
        """Free its place, in the engine or in line, if it has one."""
        caller = _caller(stream)
        self.prompt_done(stream)
        if stream in self._submitted:
            self._submitted.remove(stream)
            self._held[caller] -= 1
            if not self._held[caller]:
                del self._held[caller]
        elif stream in (line := self._waiting.get(caller, deque())):
            line.remove(stream)
            if not line:
                del self._waiting[caller]


def _caller(stream: Stream) -> int:
    return stream.output.job.request.caller


def _large_scores(stream: Stream) -> int:
    """The prompt logprobs that a sequence that has not started will bring, or 0 if they are few."""
    log_probs = stream.output.waiting_log_probs
    return log_probs if log_probs > LARGE_LOG_PROBS else 0
