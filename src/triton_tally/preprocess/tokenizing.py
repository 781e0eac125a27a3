"""The answers to `tokenize_only` and `detokenize_only`, which need no engine.

Ids stay in arrays throughout, because there can be millions, and as Python numbers they take nine times the memory.
"""

from codecs import iterdecode
from collections.abc import Iterator

import numpy as np

from triton_tally.preprocess.encoder import Encoder
from triton_tally.protocol.errors import refuse
from triton_tally.protocol.messages import Chunk, OutputOptions
from triton_tally.text.vocabulary import Vocabulary

_IDS_AT_ONCE = 16_000


def tokenized(ids: np.ndarray, encoder: Encoder, *, with_token_strs: bool) -> Chunk:
    chunk = Chunk(OutputOptions(), "", len(ids), finish_reason="stop", prompt_ids=ids.tobytes())
    if with_token_strs:
        distinct = set[int]().union(*(np.unique(batch).tolist() for batch in _batches(ids)))
        chunk.token_strs = {token: encoder.token_str(token) for token in sorted(distinct)}
    return chunk


def detokenized(ids: np.ndarray, vocabulary: Vocabulary, max_chars: int) -> Chunk:
    parts, chars = [], 0
    for part in iterdecode(_spelled(ids, vocabulary), "utf-8", errors="replace"):
        parts.append(part)
        if (chars := chars + len(part)) > max_chars:
            rule = f"must spell at most {max_chars} characters (max_prompt_chars)"
            raise refuse("prompt_token_ids", rule, f"at least {chars}")
    return Chunk(OutputOptions(), "".join(parts), len(ids), finish_reason="stop")


def _spelled(ids: np.ndarray, vocabulary: Vocabulary) -> Iterator[bytes]:
    """Special tokens are spelled out too, as the tokenizer's own `decode` does."""
    for number, batch in enumerate(_batches(ids)):
        yield b"".join(vocabulary.pieces(batch.tolist(), markers=vocabulary.all_markers, first=number == 0))


def _batches(ids: np.ndarray) -> Iterator[np.ndarray]:
    return (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))
