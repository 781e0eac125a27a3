"""What a model runner is given for one step."""

from collections.abc import Sequence
from typing import NamedTuple

BLOCK_SIZE = 32  # tokens; OpenVINO's CPU kernel knows no other


class SequenceSlice(NamedTuple):
    """Consecutive tokens of one request."""

    ids: Sequence[int]
    start: int  # the tokens before this position are in the cache
    blocks: Sequence[int]  # from position 0, with room for these tokens
    rows: int  # how many of the last tokens need logits
    adapter: str = ""  # its name; empty for the base model


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
