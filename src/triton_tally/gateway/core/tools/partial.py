"""A call's arguments as a value, although the model may have spoilt them or been cut short."""

from contextlib import suppress
from typing import Any

from jiter import from_json

from triton_tally.protocol.tools import CUSTOM_INPUT


def arguments_object(arguments: str, *, is_cut: bool) -> dict[str, Any] | None:
    """Of arguments that were cut short, the members that are whole. None if they are malformed."""
    with suppress(ValueError):
        return from_json(arguments.encode() or b"{}", partial_mode=is_cut, allow_inf_nan=False)
    return None


def custom_input(arguments: str) -> str:
    """What a custom tool gets: its one argument as far as it came, or else all that the model wrote."""
    with suppress(ValueError):
        members = from_json(arguments.encode(), partial_mode="trailing-strings")
        if not members:
            return ""
        if isinstance(text := members.get(CUSTOM_INPUT), str):
            return text
    return arguments
