from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """What an LLM's arguments and files come to."""

    compiled: bool
    weights: str
    dtype: str
    max_seq_len: int
    max_batch_size: int
    reuse: bool
