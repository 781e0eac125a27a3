"""A `TextStream` that sets the reasoning apart."""

from collections.abc import Sequence

from triton_tally.text.reasoning import ReasoningSplitter
from triton_tally.text.stream import TextStream


class SeparatedStream:
    """Its text is the answer, and only there are stop strings looked for. Offsets still count the whole reply."""

    def __init__(
        self, splitter: ReasoningSplitter, stops: Sequence[str], echo: str = "", *, keeps_stop: bool = False
    ) -> None:
        self._splitter = splitter
        self._stops = [stop.encode() for stop in stops]
        self._whole, self._reasoning = TextStream((), echo), TextStream(())
        self._answer = TextStream(stops, echo, keeps_stop=keeps_stop)

    @property
    def matched_stop(self) -> str:
        return self._answer.matched_stop

    @property
    def length(self) -> int:
        return self._whole.length

    @property
    def carry(self) -> bytes:
        return self._whole.carry

    def feed(self, pieces: list[bytes]) -> int:
        taken = 0
        while taken < len(pieces) and not (self.matched_stop or self._splitter.is_done):
            self._add(*self._splitter.feed(pieces[taken]))
            taken += 1
            # A stop string that is complete before any reasoning has opened does not wait for the next token.
            if (start := self._splitter.undecided) and any(stop in start for stop in self._stops):
                self._answer.feed([start])
        if not self.matched_stop:
            taken += self._answer.feed(pieces[taken:])
        self._whole.feed(pieces[:taken])
        return taken

    def end(self) -> None:
        if not self.matched_stop:
            self._add(*self._splitter.end())
        self._reasoning.end()
        self._answer.end()

    def release(self) -> str:
        self._whole.release()
        return self._answer.release()

    def release_reasoning(self) -> str:
        return self._reasoning.release()

    def _add(self, reasoning: bytes, answer: bytes) -> None:
        if reasoning:
            self._reasoning.feed([reasoning])
        if answer:
            self._answer.feed([answer])
