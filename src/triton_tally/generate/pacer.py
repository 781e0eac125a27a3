"""When a stream's next response goes out.

Triton's cost is per response, and its queue before postprocessing has no bound. So streams take turns, and
a turn lasts until postprocessing has acknowledged the response. Tokens that arrive meanwhile merge into the
stream's next one. The rate of responses is thus what this machine manages under its present load, with no
setting. First and last responses do not wait for a turn.
"""

# A response that never reaches postprocessing, as when `tensorrt_llm` is called alone, gives up its turn.
_PATIENCE_SECONDS = 0.1


class Pacer:
    def __init__(self) -> None:
        self._line: dict[int, None] = {}  # streams with tokens to send, longest waiting first
        self._unacknowledged: set[int] = set()
        self._turn: int | None = None
        self._turn_ends = 0.0

    def offer(self, key: int) -> None:
        self._line[key] = None

    def sent(self, key: int) -> None:
        self._unacknowledged.add(key)

    def acknowledged(self, key: int) -> None:
        self._unacknowledged.discard(key)
        if key == self._turn:
            self._turn = None

    def forget(self, key: int) -> None:
        self._line.pop(key, None)
        self.acknowledged(key)

    def next_turn(self, now: float) -> int | None:
        """The stream that may send now. It calls `sent`, or else `acknowledged` to pass."""
        if self._turn is not None and now < self._turn_ends:
            return None
        self._turn = next((key for key in self._line if key not in self._unacknowledged), None)
        if self._turn is not None:
            del self._line[self._turn]
            self._turn_ends = now + _PATIENCE_SECONDS
        return self._turn
