"""Holds each sequence's last response until the engine step has counted how the sequence ended.

The engine step learns that only from postprocessing's ack, and a client that has its last response should find
itself in the counters. The wait happens on a thread, so other responses go on meanwhile.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from triton_tally.protocol.acks import AckSender, AckStatus

_TIMEOUT_SECONDS = 0.5


class LastResponses:
    """They go out in the order in which they came."""

    def __init__(self, acks: AckSender) -> None:
        self._acks = acks
        self._held: SimpleQueue[tuple[bytes, int, float, Callable[[], None]]] = SimpleQueue()
        self._numbers: dict[bytes, int] = {}  # of the acks that are not confirmed yet, in the order of sending
        self._sent = self._confirmed = self._released = 0
        threading.Thread(target=self._run, name="last-responses", daemon=True).start()

    @property
    def is_empty(self) -> bool:
        return self._released == self._sent

    def hold(
        self,
        ack_id: bytes,
        status: AckStatus,
        send: Callable[[], None],
        failed: Sequence[int] = (),
        if_lost: Callable[[], None] | None = None,
    ) -> None:
        """Send the ack, if there is an id, and call `send` once it is confirmed, or `if_lost` if it cannot be sent."""
        self._sent += 1
        self._numbers[ack_id] = self._sent
        if ack_id and self._acks.send(ack_id, status, failed):
            self._held.put((ack_id, self._sent, time.monotonic() + _TIMEOUT_SECONDS, send))
        else:
            self._held.put((ack_id, self._sent, 0, if_lost or send))

    def _run(self) -> None:
        while True:
            ack_id, number, deadline, send = self._held.get()
            self._wait_until_confirmed(number, deadline)
            self._numbers.pop(ack_id, None)
            try:
                send()
            except Exception as error:
                logging.getLogger("tally").error("A response could not be sent: %s", error)
            self._released = number

    def _wait_until_confirmed(self, number: int, deadline: float) -> None:
        """It also reads the confirmations that it does not need, so that the socket has room for later ones."""
        while latest := self._acks.next_confirmation(deadline - time.monotonic() if self._confirmed < number else 0):
            self._confirmed = max(self._confirmed, self._numbers.get(latest, 0))
