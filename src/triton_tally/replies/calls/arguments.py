"""Reads a call's arguments as they arrive and writes them as JSON, or reads whole JSON calls."""

import json
from contextlib import suppress
from typing import Any

import msgspec
from jiter import from_json

from triton_tally.replies.calls.cursor import Cursor, Malformed, Reading, Write
from triton_tally.replies.calls.values import copy_json, escaped, is_in_key, literal_as_json, read_items
from triton_tally.replies.policy import CUSTOM_INPUT
from triton_tally.replies.schemas import Schema, alternatives, is_plain_string, type_of
from triton_tally.replies.syntax import IS_STRING, KEY, CallSyntax, Tags

_NUMBERS = ("integer", "number")
_EMPTY = msgspec.Raw(b"{}")


def arguments_begin(cursor: Cursor, syntax: CallSyntax, at: int) -> bool:
    """Looks ahead for what has to follow a call's head."""
    style = syntax.arguments
    if style is None:
        return cursor.after("{", at) is not None
    if cursor.after(_end_of(syntax), at) is not None:
        return True
    if isinstance(style, Tags):
        return cursor.after(style.opening.partition(KEY)[0], at) is not None
    at = cursor.after_space(at)
    is_quoted = cursor.character(at) in ('"', "'", *style.quote[:1])
    return is_quoted or cursor.after(style.assignment, cursor.after_run(is_in_key, at)) is not None


def read_arguments(cursor: Cursor, write: Write, syntax: CallSyntax, parameters: Schema) -> Reading[None]:
    """Arguments that are malformed or cut short get no closing brace, so that no client takes them for whole."""
    style = syntax.arguments
    if style is None:
        cursor.take((yield from cursor.look(cursor.after_space)))
        yield from copy_json(cursor, write)
        return
    write("{")
    if isinstance(style, Tags):
        yield from _tagged(cursor, write, style, parameters)
    else:
        yield from read_items(cursor, write, _end_of(syntax), style.assignment, style.quote)
    if (yield from cursor.look(cursor.after, _end_of(syntax))) is None:
        raise Malformed
    write("}")


def _end_of(syntax: CallSyntax) -> str:
    """The part of the tail that ends the arguments: its first tag or bracket."""
    return syntax.tail.split("\n")[0] if isinstance(syntax.arguments, Tags) else syntax.tail[0]


def _tagged(cursor: Cursor, write: Write, tags: Tags, parameters: Schema) -> Reading[None]:
    separator, objects = "", alternatives(parameters, parameters)
    while opening := (yield from cursor.look(_opening_tag, cursor, tags)):
        end, key, is_string = opening
        cursor.take(end)
        write(f'{separator}"{escaped(key)}": ')
        separator = ", "
        options = [option for each in objects for option in alternatives(_property(each, key), parameters)]
        if is_string or (is_string is None and options and all(map(is_plain_string, options))):
            write('"')
            yield from _tagged_text(cursor, lambda text: write(escaped(text)), tags)
            write('"')
        else:
            parts: list[str] = []
            yield from _tagged_text(cursor, parts.append, tags)
            write(_typed("".join(parts), options if is_string is None else [{}]))
    if cursor.hit_end:
        raise Malformed


def _opening_tag(cursor: Cursor, tags: Tags) -> tuple[int, str, bool | None] | None:
    """Where it ends, its key, and whether it says that the value is a string."""
    before, _, after = tags.opening.partition(KEY)
    if (start := cursor.after(before)) is None:
        return None
    stop = cursor.after_run(lambda character: character != after[0], start)
    for is_string in (True, False) if IS_STRING in after else (None,):
        if end := cursor.after(after.replace(IS_STRING, json.dumps(is_string)), stop):
            return end, cursor.between(start, stop).strip(), is_string
    return None


def _tagged_text(cursor: Cursor, write: Write, tags: Tags) -> Reading[None]:
    closing = tags.closing.strip()
    cursor.take((yield from cursor.look(cursor.after_exactly, tags.padding)) or 0)
    if not (marker := (yield from cursor.copy_until((tags.padding + closing, closing), write))):
        raise Malformed
    cursor.take(len(marker))


def _property(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties", False)


def _typed(text: str, options: list[Schema]) -> str:
    """The text as the value that it spells if the schema allows that type, and otherwise as a string."""
    literal, as_string = literal_as_json(text), f'"{escaped(text)}"'
    if literal is None:
        return as_string
    others = [option.get("type") for option in options if not is_plain_string(option)]
    kind = type_of(json.loads(literal))
    fits = kind in others or None in others or (kind in _NUMBERS and any(other in _NUMBERS for other in others))
    return literal if fits or not any(option.get("type") == "string" for option in options) else as_string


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
