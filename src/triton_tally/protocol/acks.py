"""The way back from postprocessing to the engine step.

Two facts are known only in postprocessing: that a response has been taken up, which pacing follows, and
that its client has gone, which Triton does not tell a running decoupled step. Each chunk carries a ack_id,
and postprocessing returns it over a Unix datagram socket, which costs far less than a call through Triton.
A ack_id is the socket's name and the request's handle. Both are random, and no client ever sees them.
"""

import contextlib
import secrets
import socket
from collections.abc import Iterator

_PREFIX = b"\0tally-acks-"  # Linux's abstract namespace, which leaves no file behind
_SIZE = 16


class AckReceiver:
    """The engine step's end."""

    def __init__(self) -> None:
        self._name = secrets.token_bytes(_SIZE)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(_PREFIX + self._name.hex().encode())
        self.socket.setblocking(False)

    def new_ack_id(self) -> bytes:
        return self._name + secrets.token_bytes(_SIZE)

    def acks(self) -> Iterator[tuple[bytes, bool]]:
        """Each ack id that has come back, and whether its client has gone."""
        with contextlib.suppress(BlockingIOError):
            while True:
                ack = self.socket.recv(2 * _SIZE + 1)
                yield ack[:-1], ack[-1:] == b"\1"


class AckSender:
    """Postprocessing's end."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(1)

    def acknowledge(self, ack_id: bytes, cancelled: bool) -> None:
        # A lost ack only merges more of its stream's tokens, so it is no reason to fail a response.
        with contextlib.suppress(OSError):
            self._socket.sendto(ack_id + bytes([cancelled]), _PREFIX + ack_id[:_SIZE].hex().encode())
