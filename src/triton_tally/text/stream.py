"""Decoding tokens' bytes as they arrive, and releasing only the text that is settled."""

from codecs import utf_8_decode
from collections.abc import Sequence

from triton_tally.text.stops import StopMatcher


class TextStream:
    def __init__(self, stops: Sequence[str], echo: str = "") -> None:
        self._matcher = StopMatcher(stops) if stops else None
        self._unreleased = [echo]
        self._cut = 0  # characters at the end that lie at or after a stop string
        self._ended = False
        self.carry = b""
        """The start of a character that is still open."""
        self.length = len(echo)
        """Whole characters so far, before any cut."""

    @property
    def stopped(self) -> bool:
        return self._cut > 0

    def feed(self, pieces: list[bytes]) -> int:
        """Take tokens' bytes up to the one that completes a stop string, and say how many were taken."""
        if self._matcher is None:
            self._decode(b"".join(pieces))
            return len(pieces)
        for taken, piece in enumerate(pieces, start=1):
            self._decode(piece)
            if self._cut:
                return taken
        return len(pieces)

    def end(self) -> None:
        """No more bytes will come: an open character becomes U+FFFD, and a near match is text after all."""
        if not self._cut:
            self._decode(b"", final=True)
        self._ended = True

    def release(self) -> str:
        text = "".join(self._unreleased)
        held = self._cut or (len(self._matcher.near) if self._matcher and not self._ended else 0)
        self._unreleased = [text[len(text) - held :]]
        return text[: len(text) - held]

    def _decode(self, data: bytes, *, final: bool = False) -> None:
        data = self.carry + data
        text, used = utf_8_decode(data, "replace", final)
        self.carry = data[used:]
        self.length += len(text)
        self._unreleased.append(text)
        if self._matcher:
            self._cut = self._matcher.feed(text) or 0
