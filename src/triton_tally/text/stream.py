"""Decoding tokens' bytes as they arrive, and releasing only the text that is settled."""

from codecs import utf_8_decode
from collections.abc import Sequence

from triton_tally.text.stops import StopMatcher


class TextStream:
    def __init__(self, stops: Sequence[str], echo: str = "", *, keeps_stop: bool = False) -> None:
        """With `keeps_stop`, the text is cut after the stop string instead of before it."""
        self._matcher = StopMatcher(stops) if stops else None
        self._keeps_stop = keeps_stop
        self._unreleased = [echo]
        self._cut = 0  # characters at the end that a stop string cuts off
        self._ended = False
        self.matched_stop = ""
        """The stop string that ended the text, if one has."""
        self.carry = b""
        """The start of a character that is still open."""
        self.length = len(echo)
        """Whole characters so far, before any cut."""

    def feed(self, pieces: list[bytes]) -> int:
        """Take tokens' bytes up to the one that completes a stop string, and say how many were taken."""
        if self._matcher is None:
            self._decode(b"".join(pieces))
            return len(pieces)
        for taken, piece in enumerate(pieces, start=1):
            self._decode(piece)
            if self.matched_stop:
                return taken
        return len(pieces)

    def end(self) -> None:
        """No more bytes will come: an open character becomes U+FFFD, and a near match is text after all."""
        if not self.matched_stop:
            self._decode(b"", final=True)
        self._ended = True

    def release(self) -> str:
        text = "".join(self._unreleased)
        held = self._cut
        if self._matcher and not (self.matched_stop or self._ended or self._keeps_stop):
            held = len(self._matcher.near)
        self._unreleased = [text[len(text) - held :]]
        return text[: len(text) - held]

    def _decode(self, data: bytes, *, final: bool = False) -> None:
        data = self.carry + data
        text, used = utf_8_decode(data, "replace", final)
        self.carry = data[used:]
        self.length += len(text)
        self._unreleased.append(text)
        if self._matcher and (match := self._matcher.feed(text)):
            self.matched_stop = match.stop
            self._cut = match.distance - len(match.stop) if self._keeps_stop else match.distance
