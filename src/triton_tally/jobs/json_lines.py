"""One line of a JSON Lines file."""

from typing import Any

import msgspec


class BadLine(Exception):
    """Says what is wrong with the line, but not which line it is."""


def parse_object(text: str) -> dict[str, Any]:
    if text.startswith("["):
        raise BadLine("starts a JSON list: write one object on each line, as `jq -c '.[]'` does")
    try:
        value = msgspec.json.decode(text)
    except UnicodeEncodeError:  # see `read_lines`
        raise BadLine("is not UTF-8: save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLine(f"is not one JSON object ({error})") from None
    if not isinstance(value, dict):
        raise BadLine(f"must be a JSON object, got {text[:40]!r}")
    return value
