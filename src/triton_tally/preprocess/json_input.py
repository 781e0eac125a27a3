"""Parsing JSON that a client sent."""

import re
from typing import Any

import msgspec

from triton_tally.protocol.errors import refuse

# Any escape in a JSON string. The group holds a surrogate that is not half of a pair.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|u(d[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)


def parse_json(text: str, field: str, max_depth: int) -> Any:
    """Strict JSON, so no NaN and no lone surrogates, nested at most `max_depth` deep."""
    too_deep = f"must nest at most {max_depth} deep (max_json_depth)"
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        if lone := next(filter(None, _ESCAPE.findall(text)), None):
            raise refuse(field, "must not hold a lone surrogate", chr(int(lone, 16))) from None
        raise refuse(field, f"must be valid JSON ({error})", text) from None
    except RecursionError:
        raise refuse(field, too_deep, text) from None
    if (depth := depth_of(value)) > max_depth:
        raise refuse(field, too_deep, depth)
    return value


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [entry for entry in level if isinstance(entry, dict | list)]:
        depth += 1
        level = [child for entry in level for child in (entry.values() if isinstance(entry, dict) else entry)]
    return depth
