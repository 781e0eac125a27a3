"""Finding the chunks whose ack will never come.

From 2.74 on, Triton drops a cancelled request before the model sees it (core pull request 522), so postprocessing
cannot report a client that has left. Its chunks just go unanswered, and so do those of a postprocessing step that is
merely slow. No timeout tells the two apart, but order does: postprocessing has one queue. When an ack is overdue, a
fence, an empty chunk that belongs to no client, is sent through that queue. Once the fence has come through, every
chunk that was sent before it and is still unacknowledged was dropped, or its ack was lost.
"""

from collections.abc import Callable, Iterator

from triton_tally.generate.requests import OpenSequence

SendFence = Callable[[Callable[[bool], None]], None]
"""Sends a fence, without waiting. It calls back, on the engine step's thread, with whether the fence came through."""

_OVERDUE_SECONDS = 0.1


class AckTracker:
    def __init__(self, send_fence: SendFence) -> None:
        self._send_fence = send_fence
        self._sequences: dict[bytes, OpenSequence] = {}
        self._sent: dict[OpenSequence, float] = {}  # since when each sequence has waited for an ack, the longest first
        self._missed: set[OpenSequence] = set()  # those whose previous ack never came
        self._fence_is_out = False
        self._fenced_until = -1.0  # a fence has passed all that was sent by then

    def sequence_of(self, ack_id: bytes) -> OpenSequence | None:
        return self._sequences.get(ack_id)

    def sent(self, sequence: OpenSequence, now: float) -> None:
        self._sequences[sequence.ack_id] = sequence
        self._sent.setdefault(sequence, now)

    def acknowledged(self, sequence: OpenSequence) -> None:
        self._sent.pop(sequence, None)
        self._missed.discard(sequence)

    def forget(self, sequence: OpenSequence) -> None:
        self.acknowledged(sequence)
        self._sequences.pop(sequence.ack_id, None)

    def fence_if_overdue(self, now: float) -> None:
        # Only chunks that are overdue now are judged, since newer servers queue a chunk a moment after it is sent.
        until = now - _OVERDUE_SECONDS
        if self._fence_is_out or next(iter(self._sent.values()), now) > until:
            return

        def passed(came_through: bool) -> None:
            self._fence_is_out = False
            if came_through:
                self._fenced_until = until

        self._fence_is_out = True
        self._send_fence(passed)

    def missed(self) -> Iterator[tuple[OpenSequence, bool]]:
        """Each sequence whose ack a fence has overtaken, and whether that is its second in a row.

        Read the acks that have arrived first.
        """
        while (sequence := next(iter(self._sent), None)) and self._sent[sequence] <= self._fenced_until:
            del self._sent[sequence]
            again = sequence in self._missed
            self._missed.add(sequence)
            yield sequence, again
