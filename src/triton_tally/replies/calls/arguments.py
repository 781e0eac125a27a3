"""Reads a call's arguments in a family's syntax, and writes them as a JSON object while they arrive."""

import json
from typing import Any

from triton_tally.replies.calls.cursor import Cursor, Malformed, Reading, Write
from triton_tally.replies.calls.values import copy_json, escaped, is_in_key, literal_as_json, read_items
from triton_tally.replies.schemas import Schema, alternatives, is_plain_string, type_of
from triton_tally.replies.syntax import IS_STRING, KEY, CallSyntax, Tags

_NUMBERS = ("integer", "number")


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
