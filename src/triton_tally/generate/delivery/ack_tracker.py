"""Takes each ack to its delivery, and finds the chunks whose ack will never come.

From 2.74 on, Triton drops a cancelled request before the model sees it (core pull request 522), so postprocessing
cannot report a client that has left. Its chunks just go unanswered, and so do those of a postprocessing step that is
merely slow. No timeout tells the two apart, but order does: postprocessing has one queue. When an ack is overdue, a
fence, an empty chunk that belongs to no client, is sent through that queue. Once the fence has come through, every
chunk that was sent before it and is still unacknowledged was dropped, or its ack was lost. If a fence failed while the
chunk waited, postprocessing was dead, and the chunk's client has had an error from Triton.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from triton_tally.protocol.acks import Ack, AckStatus

SendFence = Callable[[Callable[[bool], None]], None]
"""Sends a fence, without waiting. It calls back, on the engine step's thread, with whether the fence came through."""

_OVERDUE_SECONDS = 0.1


class AckSource(Protocol):
    def new_ack_id(self) -> bytes: ...

    def received(self) -> Iterable[Ack]: ...

    def confirm(self, ack: Ack) -> None: ...


class Sender(Protocol):
    def take_ack(self, ack: Ack) -> None: ...

    def miss_ack(self, ack_id: bytes, *, again: bool, has_failed: bool) -> None:
        """A fence has overtaken it. `again` says that the one before with this id never came either.

        `has_failed` says that postprocessing failed meanwhile.
        """


class AckTracker:
    def __init__(self, source: AckSource, send_fence: SendFence) -> None:
        self._source, self._send_fence = source, send_fence
        self.new_ack_id = source.new_ack_id
        self.unconfirmed: Ack | None = None  # the latest ack that ended a sequence
        self._senders: dict[bytes, Sender] = {}
        self._sent: dict[bytes, float] = {}  # since when each id has waited for an ack, the longest first
        self._missed: set[bytes] = set()  # those whose previous ack never came
        self._failed: set[bytes] = set()  # those that were waiting when a fence failed
        self._fence_is_out = False
        self._fenced_until = -1.0  # a fence has passed all that was sent by then

    def sent(self, ack_id: bytes, sender: Sender, now: float) -> None:
        self._senders[ack_id] = sender
        self._sent.setdefault(ack_id, now)

    def acknowledged(self, ack_id: bytes) -> None:
        self._sent.pop(ack_id, None)
        self._missed.discard(ack_id)
        self._failed.discard(ack_id)

    def forget(self, ack_id: bytes) -> None:
        self.acknowledged(ack_id)
        self._senders.pop(ack_id, None)

    def poll(self) -> None:
        for ack in self._source.received():
            if ack.status in (AckStatus.FINISHED, AckStatus.FAILED):
                self.unconfirmed = ack
            if sender := self._senders.get(ack.ack_id):
                sender.take_ack(ack)
        while (ack_id := next(iter(self._sent), None)) and self._sent[ack_id] <= self._fenced_until:
            del self._sent[ack_id]
            again = ack_id in self._missed
            self._missed.add(ack_id)
            self._senders[ack_id].miss_ack(ack_id, again=again, has_failed=ack_id in self._failed)

    def confirm(self) -> None:
        """Let postprocessing send the last responses that it holds."""
        if self.unconfirmed:
            self._source.confirm(self.unconfirmed)
            self.unconfirmed = None

    def fence_if_overdue(self, now: float) -> None:
        # Only chunks that are overdue now are judged, since newer servers queue a chunk a moment after it is sent.
        until = now - _OVERDUE_SECONDS
        if self._fence_is_out or next(iter(self._sent.values()), now) > until:
            return

        def passed(came_through: bool) -> None:
            self._fence_is_out = False
            if came_through:
                self._fenced_until = until
            else:
                self._failed.update(self._sent)

        self._fence_is_out = True
        self._send_fence(passed)
