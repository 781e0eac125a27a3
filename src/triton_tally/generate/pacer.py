"""When a stream's next response goes out.

Triton's cost is per response, and its queue before postprocessing has no bound. So streams take turns, and
a turn lasts until postprocessing has acknowledged the response. Tokens that arrive meanwhile merge into the
stream's next one. The rate of responses is thus what this machine manages under its present load, with no
setting. First and last responses do not wait for a turn.

A crowd of those would make every turn long, and starve the streams in between. So a turn also ends after a
few times the quickest one so far. No stream gets another before its last is acknowledged, which bounds the queue.
"""

_LONGEST_TURN = 4  # times the quickest


class Pacer:
    def __init__(self) -> None:
        self._line: dict[int, None] = {}  # streams with tokens to send, longest waiting first
        self._unacknowledged: dict[int, float] = {}  # when each was sent
        self._turn: int | None = None
        self._turn_began = 0.0
        self._quickest = 0.025

    def offer(self, key: int) -> None:
        self._line[key] = None

    def sent(self, key: int, now: float) -> None:
        self._unacknowledged[key] = now

    def acknowledged(self, key: int, now: float) -> None:
        if (sent := self._unacknowledged.pop(key, None)) is not None:
            self._quickest = min(self._quickest, now - sent)

    def forget(self, key: int) -> None:
        self._line.pop(key, None)
        self._unacknowledged.pop(key, None)

    def next_turn(self, now: float) -> int | None:
        """The stream that may send now. If it does not, the next call gives another."""
        if self._turn in self._unacknowledged and now < self._turn_began + _LONGEST_TURN * self._quickest:
            return None
        self._turn = next((key for key in self._line if key not in self._unacknowledged), None)
        if self._turn is not None:
            del self._line[self._turn]
            self._turn_began = now
        return self._turn
