"""The channel, as a gateway sees it. Its messages between the steps are in `messages.py`.

Triton spends about 1 ms on each response, so all of a gateway's streams share the responses of one ensemble request.
The gateway gives its channel a random name, which is what keeps others from reading, feeding or closing it.

- A gateway keeps that request open while it has work. Triton keeps a request's responses until it ends, so after each
  megabyte a new request takes over.
- The gateway's requests travel in submissions, several at a time. One that preprocessing does not finish along with
  the others is sent again, alone.
- After each step of the engine, one write puts the new tokens in the journal, and one frame carries them. A row that
  fails ends only its own request.
- If either end hears nothing for `SILENCE_SECONDS`, or a frame is lost, the channel's requests end in an error and cost
  what was sent of them. The gateway's next request opens a new channel.
"""

from typing import Any

from msgspec import Struct

from triton_tally.protocol.messages import ChannelAction, Codec

NAME_BYTES = 16
KEEP_ALIVE_SECONDS = 1  # the longest time between two frames that ask for a receipt
SILENCE_SECONDS = 20  # after which either end gives the other up
SMALL_REQUEST_BYTES = 16 << 10
# In a submission, if they are small. More would pass the steps as one convoy, and keep only one of them busy.
MOST_REQUESTS = 32

PackedInputs = dict[str, bytes | list[bytes]]
"""By tensor name: the elements of a BYTES tensor, or the memory of any other."""

Row = dict[str, Any]
"""One response to one request, by the names of the ensemble's outputs.

A tensor of one element is that element, with BYTES as `str`. A UINT8 tensor is `bytes`, and any other is a flat list.
A row with `error` has nothing else. One with `is_part` has only a part of the per-token tensors, which belongs
in front of those of its sequence's next row.
One with `is_accepted` only says that a stream, which has no token yet, will not be refused.
"""


class Submission(Struct, array_like=True):
    """The input `gateway_channel`: requests that share one round trip, each with the number that its rows get."""

    channel: bytes
    action: ChannelAction
    requests: list[tuple[int, PackedInputs]]


class Rows(Struct, array_like=True):
    """The output `channel_frame`."""

    rows: list[tuple[int, Row]]
    wants_receipt: bool = False
    error: str = ""  # tagged. The channel ends with it


SUBMISSIONS: Codec[Submission] = Codec(Submission, "gateway_channel")
ROWS: Codec[Rows] = Codec(Rows, "channel_frame")


def packed_size(inputs: PackedInputs) -> int:
    return sum(len(value) if isinstance(value, bytes) else sum(map(len, value)) for value in inputs.values())
