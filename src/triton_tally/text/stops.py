"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple


class StopMatch(NamedTuple):
    stop: str
    distance: int  # from its first character to the end of the text so far


class StopMatcher:
    """The cost per character follows the length of the near match, not the number of stops or the text."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = frozenset(stops)
        self._sorted = sorted(self._stops)
        self._initials = frozenset(stop[:1] for stop in self._stops)
        self.near = ""
        """The longest end of the text so far that begins a stop string."""

    def feed(self, text: str) -> StopMatch | None:
        """Of the stop strings that `text` completes, the one that starts first, and of those the shortest."""
        if not self.near and self._initials.isdisjoint(text):
            return None
        near, earliest = self.near, None
        for position, character in enumerate(text, start=1):
            near += character
            while near and not self._begins_stop(near):
                near = near[1:]
            for start in range(len(near)):
                if near[start:] in self._stops:
                    distance = len(near) - start + len(text) - position
                    if earliest is None or distance > earliest.distance:
                        earliest = StopMatch(near[start:], distance)
                    break
        self.near = near
        return earliest

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
