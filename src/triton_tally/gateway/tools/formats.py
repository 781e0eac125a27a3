"""The ways in which models write tool calls.

Hermes, Qwen   <tool_call>{"name": "f", "arguments": {}}</tool_call>
Llama 3        {"name": "f", "parameters": {}}, first in the answer or after <|python_tag|>; more after ";"
               <function=f>{}</function>
Mistral        [TOOL_CALLS][{"name": "f", "arguments": {}}]
               [TOOL_CALLS]f[ARGS]{}
"""

import re
from collections.abc import Container, Iterator

import msgspec

from triton_tally.gateway.tools.calls import ValueScanner

MARKERS = ("<tool_call>", "<|python_tag|>", "<function=", "[TOOL_CALLS]")
BARE_STARTS = ('{"name"', '{"type"')
"""How a call with no marker starts, once white space is taken out."""

MARKER = re.compile("|".join(map(re.escape, MARKERS)))
_BARE = re.compile(r'\s*(?=\{\s*"(?:name|type)")')
_NEXT_BARE = re.compile(r"\s*(?:[;,]\s*)?(?=\{)")
_OPENING = re.compile(
    r"(?:<tool_call>|<\|python_tag\|>|\[TOOL_CALLS\])\s*(?=\{|\[\s*\{)"
    r"|<function=(?P<llama>[\w.-]+)>\s*(?=\{)"
    r"|\[TOOL_CALLS\]\s*(?P<mistral>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{)"
)
_CLOSING = re.compile(r"(?:\s*(?:</tool_call>|</function>))?")
_EMPTY = msgspec.Raw(b"{}")

Found = list[tuple[str, str]]
"""Names, each with its arguments as JSON."""


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def split_calls(text: str, names: Container[str], at_start: bool) -> tuple[str, Found]:
    """The content and the calls in an answer's end. All but valid calls of known tools is content."""
    content, calls, position = [], [], 0
    for start, end, found in _spans(text, names, at_start):
        content.append(text[position:start].rstrip())
        calls += found
        position = end
    if not calls or text[position:].strip():
        content.append(text[position:])
    return "".join(content), calls


def _spans(text: str, names: Container[str], at_start: bool) -> Iterator[tuple[int, int, Found]]:
    position = 0
    bare = _BARE.match(text) if at_start else None
    while opening := bare or _OPENING.search(text, position):
        if (position := ValueScanner().end(text, opening.end()) or 0) == 0:
            return
        name = opening[opening.lastgroup] if opening.lastgroup else None
        found = _decode(text[opening.end() : position], name, marked=not bare)
        bare = None
        if found and all(called in names for called, _ in found):
            position += len(closing[0]) if (closing := _CLOSING.match(text, position)) else 0
            yield opening.start(), position, found
            bare = _NEXT_BARE.match(text, position)


def _decode(value: str, name: str | None, marked: bool) -> Found:
    try:
        if name:
            return [(name, _arguments(value))]
        written = msgspec.json.decode(value, type=_Written | list[_Written])
        # With no marker and no arguments, {"name": ...} is more likely an answer in JSON than a call.
        default = _EMPTY if marked else msgspec.Raw()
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
