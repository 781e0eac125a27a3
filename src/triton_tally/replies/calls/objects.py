"""Calls and their arguments as JSON objects: in any spelling, spoilt, or cut short."""

from contextlib import suppress

import msgspec
from jiter import from_json

from triton_tally.replies.calls.cursor import Cursor
from triton_tally.replies.policy import CUSTOM_INPUT

_EMPTY = msgspec.Raw(b"{}")


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def object_start(cursor: Cursor, lead: str) -> int | None:
    """Looks ahead for `lead` and an object that may be a call, or a list of them, and returns where that starts."""
    if (at := cursor.after(lead)) is None:
        return None
    starts = ("{", "[{") if lead.strip() else ('{"name"', '{"type"')
    return cursor.after_space(at) if any(cursor.after(start, at) for start in starts) else None


def decode_calls(text: str, *, marked: bool) -> list[tuple[str, str]]:
    """Each name with its arguments as JSON, or nothing if the text is not all calls."""
    # With no marker and no arguments, {"name": ...} is more likely an answer in JSON than a call.
    default = _EMPTY if marked else msgspec.Raw()
    try:
        written = msgspec.json.decode(text, type=_Written | list[_Written])
        return [
            (call.name, _arguments(bytes(call.arguments or call.parameters or default).decode()))
            for call in (written if isinstance(written, list) else [written])
        ]
    except (msgspec.DecodeError, RecursionError):
        return []


def _arguments(value: str) -> str:
    """The arguments as the model spelt them. Some models put them in a string, as OpenAI's API does."""
    if value.startswith('"'):
        value = msgspec.json.decode(value, type=str)
    msgspec.json.decode(value, type=dict)
    return value


def custom_input(arguments: str) -> str:
    """What a custom tool gets: its one argument as far as it came, or else all that the model wrote."""
    with suppress(ValueError):
        members = from_json(arguments.encode(), partial_mode="trailing-strings")
        if not members:
            return ""
        if isinstance(text := members.get(CUSTOM_INPUT), str):
            return text
    return arguments
