"""The way back from postprocessing to the engine step.

Two facts are known only in postprocessing: that a response has been taken up, which pacing follows, and
that its client has gone, which Triton does not tell a running decoupled step. Each chunk carries a ticket,
and postprocessing returns it over a Unix datagram socket, which costs far less than a call through Triton.
A ticket is the socket's name and the request's handle. Both are random, and no client ever sees them.
"""

import contextlib
import secrets
import socket
from collections.abc import Iterator

_PREFIX = b"\0tally-receipts-"  # Linux's abstract namespace, which leaves no file behind
_SIZE = 16


class Mailbox:
    """The engine step's end."""

    def __init__(self) -> None:
        self._name = secrets.token_bytes(_SIZE)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(_PREFIX + self._name.hex().encode())
        self.socket.setblocking(False)

    def new_ticket(self) -> bytes:
        return self._name + secrets.token_bytes(_SIZE)

    def receipts(self) -> Iterator[tuple[bytes, bool]]:
        """Each ticket that has come back, and whether its client has gone."""
        with contextlib.suppress(BlockingIOError):
            while True:
                receipt = self.socket.recv(2 * _SIZE + 1)
                yield receipt[:-1], receipt[-1:] == b"\1"


class Courier:
    """Postprocessing's end."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(1)

    def acknowledge(self, ticket: bytes, cancelled: bool) -> None:
        # A lost receipt only merges more of its stream's tokens, so it is no reason to fail a response.
        with contextlib.suppress(OSError):
            self._socket.sendto(ticket + bytes([cancelled]), _PREFIX + ticket[:_SIZE].hex().encode())
