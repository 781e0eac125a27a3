"""Searching for markers, such as `</think>`, in text that may end in the middle of one."""

import re
from functools import cache


@cache
def marker_pattern(*markers: str) -> re.Pattern[str]:
    """Finds a whole marker, as group 1, or else the start of one at the very end of the text."""
    starts = sorted({marker[:length] for marker in markers for length in range(1, len(marker))})
    whole, partial = ("|".join(map(re.escape, group)) or "(?!)" for group in (markers, starts))
    return re.compile(rf"({whole})|(?:{partial})\Z")


@cache
def byte_marker_pattern(*markers: str) -> re.Pattern[bytes]:
    """The same, in UTF-8. Latin-1 only serves to hold each byte as one character."""
    pattern = marker_pattern(*(marker.encode().decode("latin-1") for marker in markers)).pattern
    return re.compile(pattern.encode("latin-1"))
