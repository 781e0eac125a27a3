"""Acknowledgements, from postprocessing back to the engine step.

Three facts are known only in postprocessing: that a chunk has been taken up, which pacing follows; that its
client has gone, which Triton does not tell a running decoupled step; and that it could not be turned into tensors.
So each chunk carries an ack id, and postprocessing returns that over a Unix datagram socket, which costs far less
than a call through Triton. An ack id is the socket's name and a handle for the sequence, or for a channel's frame.
Both are random, and no client of the ensemble sees them.
"""

import contextlib
import secrets
import select
import socket
from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

_PREFIX = b"\0tally-acks-"  # Linux's abstract namespace, which leaves no file behind
_NAME_BYTES = _HANDLE_BYTES = 16
_ID_BYTES = _NAME_BYTES + _HANDLE_BYTES
_MOST_BYTES = 1 << 16
_SEND_TIMEOUT_SECONDS = 0.5


class AckStatus(IntEnum):
    TAKEN = 0  # work on a chunk has begun
    CLIENT_LEFT = 1
    FAILED = 2
    FINISHED = 3  # a sequence's last chunk has become tensors


class Ack(NamedTuple):
    ack_id: bytes
    status: int
    sender: bytes = b""
    failed: Sequence[int] = ()  # of a frame: the requests whose rows could not be made


class AckReceiver:
    """The engine step's end."""

    def __init__(self) -> None:
        self._name = secrets.token_bytes(_NAME_BYTES)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(_address(self._name))
        self.socket.setblocking(False)
        self.is_busy = False  # whether the latest call of `received` found any
        self._unconfirmed: Ack | None = None

    def new_ack_id(self) -> bytes:
        return self._name + secrets.token_bytes(_HANDLE_BYTES)

    def received(self) -> Iterator[Ack]:
        """The acks that have come since the last call."""
        if self._unconfirmed:
            self.confirm(self._unconfirmed)
        self.is_busy = False
        with contextlib.suppress(BlockingIOError):
            while True:
                datagram, sender = self.socket.recvfrom(_MOST_BYTES)
                if len(datagram) > _ID_BYTES and len(failed := datagram[_ID_BYTES + 1 :]) % 8 == 0:
                    self.is_busy = True
                    yield Ack(datagram[:_ID_BYTES], datagram[_ID_BYTES], sender, array("q", failed))

    def confirm(self, ack: Ack) -> None:
        """Tell the sender that the requests which this ack and its earlier ones ended have been counted.

        Linux queues as few as 10 datagrams for a socket. If the sender's queue is full, `received` tries again.
        """
        self._unconfirmed = None
        try:
            self.socket.sendto(ack.ack_id, ack.sender or b"")
        except BlockingIOError:
            self._unconfirmed = ack
        except OSError:
            pass  # the sender has gone


class AckSender:
    """Postprocessing's end."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("")  # the kernel picks a name, to which confirmations come
        self._socket.settimeout(_SEND_TIMEOUT_SECONDS)

    def send(self, ack_id: bytes, status: AckStatus, failed: Sequence[int] = ()) -> bool:
        datagram = ack_id + bytes([status]) + array("q", failed).tobytes()
        with contextlib.suppress(OSError):
            return len(datagram) <= _MOST_BYTES and bool(self._socket.sendto(datagram, _address(ack_id[:_NAME_BYTES])))
        return False

    def next_confirmation(self, seconds: float) -> bytes | None:
        """The id of an ack up to which the engine step has counted all, if it says so in time."""
        if select.select([self._socket], [], [], max(seconds, 0))[0]:
            return self._socket.recv(_ID_BYTES)
        return None


def _address(name: bytes) -> bytes:
    return _PREFIX + name.hex().encode()
