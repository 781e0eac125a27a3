"""When a stream's next response goes out.

Triton's cost is per response, and its queue before postprocessing has no bound. So streams take turns, round
robin, and a turn lasts until postprocessing acknowledges the response. Tokens that arrive meanwhile merge into
the stream's next one. The rate of responses is thus what this machine manages under its present load, with no
setting. First and last responses do not wait for a turn.

Many of those at once would make every turn long, and starve the streams in between. So a turn also ends after a
few times the quickest one so far. No stream gets another before its last is acknowledged, which bounds the queue.

A response with thousands of logprobs keeps postprocessing busy for long. Such responses go one at a time, so that
no other waits behind more than one or two of them.

An engine on the CPU stands still while a response is on its way. Beside one, the streams rest between turns.
"""

LARGE_LOG_PROBS = 4096  # in one response

_LONGEST_TURN = 8  # times the quickest
_REST = 40  # times the quickest turn, for each stream: responses then take a few percent of the machine
_LONGEST_REST_SECONDS = 0.12


class Pacer:
    def __init__(self, *, rests: bool) -> None:
        self._rests = rests
        self._line: dict[int, None] = {}  # streams with tokens to send, longest waiting first
        self._sent: dict[int, float] = {}  # when each stream last did
        self._unacknowledged: set[int] = set()
        self._turn: int | None = None
        self._quickest = 0.025

    def offer(self, key: int) -> None:
        self._line[key] = None

    def sent(self, key: int, now: float) -> None:
        self._sent[key] = now
        self._unacknowledged.add(key)

    def acknowledged(self, key: int, now: float) -> None:
        if key in self._unacknowledged:
            self._unacknowledged.remove(key)
            self._quickest = min(self._quickest, now - self._sent[key])

    def stop_waiting(self, key: int) -> None:
        """The ack of its last response will not come, so it may have another turn without."""
        self._unacknowledged.discard(key)

    def forget(self, key: int) -> None:
        self._line.pop(key, None)
        self._sent.pop(key, None)
        self._unacknowledged.discard(key)

    def next_turn(self, now: float) -> int | None:
        """The stream that may send now. If it does not, the next call gives another."""
        if self._turn in self._unacknowledged and now < self._sent[self._turn] + _LONGEST_TURN * self._quickest:
            return None
        rest = min(_REST * self._quickest * len(self._sent), _LONGEST_REST_SECONDS) if self._rests else 0
        free = (key for key in self._line if key not in self._unacknowledged)
        self._turn = next((key for key in free if self._sent[key] + rest <= now), None)
        if self._turn is not None:
            del self._line[self._turn]
        return self._turn


class LargeResponses:
    """The line of streams whose next response is large."""

    def __init__(self) -> None:
        self._line: dict[int, int] = {}  # each stream with its logprobs, longest waiting first
        self._turn: int | None = None  # the stream whose large response is not acknowledged yet
        self.waiting_log_probs = 0

    def offer(self, key: int, log_probs: int) -> None:
        self.waiting_log_probs += log_probs - self._line.get(key, 0)
        self._line[key] = log_probs

    def end_turn(self, key: int) -> None:
        if key == self._turn:
            self._turn = None

    def leave_line(self, key: int) -> None:
        self.waiting_log_probs -= self._line.pop(key, 0)

    def next_turn(self) -> int | None:
        if self._turn is not None or not self._line:
            return None
        self._turn = next(iter(self._line))
        self.leave_line(self._turn)
        return self._turn
