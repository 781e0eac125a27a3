"""Reads an answer in which the model may call tools, in any of the `formats`."""

from collections.abc import Container

from triton_tally.gateway.tools.calls import Call, Reader
from triton_tally.gateway.tools.formats import BARE_STARTS, MARKER, MARKERS, split_calls

_MARKER_STARTS = {marker[:length] for marker in MARKERS for length in range(1, len(marker))}
_LONGEST_MARKER = max(map(len, MARKERS))


class FreeReader(Reader):
    """Content streams until something looks like a call, and the rest waits for the end of the answer.

    Only then is it known whether that was a call, and a delta cannot be taken back.
    """

    def __init__(self, names: Container[str], parallel: bool) -> None:
        self._names = names
        self._limit = None if parallel else 1
        self._held: list[str] = []
        self._at_start = True
        self._waiting = False

    def read(self, text: str, last: bool) -> tuple[str, list[Call]]:
        self._held.append(text)
        if last:
            content, found = split_calls("".join(self._held), self._names, self._at_start)
            self.called = bool(found)
            return content, [Call(i, name, arguments) for i, (name, arguments) in enumerate(found[: self._limit])]
        if self._waiting or not text.strip():
            return "", []
        held = "".join(self._held)
        content = held[: self._safe_length(held)].rstrip()  # white space before a call is not content
        self._held = [held[len(content) :]]
        self._at_start = self._at_start and not content
        return content, []

    def _safe_length(self, held: str) -> int:
        if self._at_start:
            squeezed = "".join(held.split())
            self._waiting = squeezed.startswith(BARE_STARTS)
            if self._waiting or any(start.startswith(squeezed) for start in BARE_STARTS):
                return 0
        if marker := MARKER.search(held):
            self._waiting = True
            return marker.start()
        tails = range(max(0, len(held) - _LONGEST_MARKER), len(held))
        return next((start for start in tails if held[start:] in _MARKER_STARTS), len(held))
