"""Parsing JSON that a client sent."""

from typing import Any

import msgspec

from triton_tally.errors import refuse


def parse_json(text: str, field: str, max_depth: int) -> Any:
    """Strict JSON, so no NaN and no lone surrogates, nested at most `max_depth` deep."""
    too_deep = f"must nest at most {max_depth} deep (max_json_depth)"
    try:
        value = msgspec.json.decode(text.removeprefix("\ufeff"))
    except msgspec.DecodeError as error:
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
