"""Tokenizing a long text in overlapping windows, because a tokenizer takes some hundred bytes for each character.

Cutting a text changes the tokens near the cut. So two windows are joined only at a seam: a stretch well inside both,
in which they have the same tokens at the same places.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.models import Unigram

_WINDOW_CHARS = 32_000
_SEAM_CHARS = 1000  # several times the longest token. As many characters lie between a seam and a window's edge
# In a run of one character the tokens depend on where the run begins, and SentencePiece puts a space before a
# window. One of these shifts of the window's start makes up for that.
_SHIFTS = (0, -1, 1, -2, 2)
# A unigram model splits a repetitive word by its whole length, so only varied tokens make a seam there.
_UNIGRAM_SEAM_IDS = 16


@dataclass(frozen=True)
class _Window:
    start: int
    end: int
    ids: list[int]
    positions: list[int]  # where each token begins in the whole text

    def between(self, start: int, end: int) -> tuple[list[int], list[int]]:
        """The ids and positions of the tokens that begin in a range."""
        tokens = slice(bisect_left(self.positions, start), bisect_left(self.positions, end))
        return self.ids[tokens], self.positions[tokens]


def ids_by_window(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Joined, they are the text's ids, with no special token added."""
    window, done = _encode(tokenizer, text, 0, _WINDOW_CHARS), 0
    while window.end < len(text):
        seam = window.end - 2 * _SEAM_CHARS
        if following := _following(tokenizer, text, window, seam):
            yield window.between(done, seam)[0]
            window, done = following, seam
        else:  # as where a tokenizer drops a long stretch of text, or makes one unknown token of it
            window = _encode(tokenizer, text, window.start, 2 * (window.end - window.start))
    yield window.between(done, len(text) + 1)[0]


def _following(tokenizer: Tokenizer, text: str, window: _Window, seam: int) -> _Window | None:
    """The next window, if there is one that agrees with this one from `seam` on."""
    expected = window.between(seam, seam + _SEAM_CHARS)
    _, lead_in = window.between(seam - _SEAM_CHARS, seam)
    if len(expected[0]) < 2 or not lead_in:
        return None
    if isinstance(tokenizer.model, Unigram) and len(set(expected[0])) < _UNIGRAM_SEAM_IDS:
        return None
    candidates = (_encode(tokenizer, text, lead_in[0] + shift, _WINDOW_CHARS) for shift in _SHIFTS)
    return next((each for each in candidates if each.between(seam, seam + _SEAM_CHARS) == expected), None)


def _encode(tokenizer: Tokenizer, text: str, start: int, length: int) -> _Window:
    # The batch call releases the GIL.
    (encoding,) = tokenizer.encode_batch([text[start : start + length]], add_special_tokens=False)
    return _Window(start, start + length, encoding.ids, [start + offset for offset, _ in encoding.offsets])
