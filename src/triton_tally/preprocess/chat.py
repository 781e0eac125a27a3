"""Checking a chat in OpenAI's form, and putting it as chat templates expect it."""

from typing import Any

import msgspec

from triton_tally.preprocess.inputs import Values
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.protocol.json_input import parse_json
from triton_tally.protocol.limits import check_count
from triton_tally.settings import Settings

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(msgspec.Struct):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


def read_chat(values: Values, settings: Settings) -> Chat:
    def read(name: str, kind: type, noun: str) -> Any:
        if name != "messages" and not values.get(name):
            return kind()
        value = parse_json(values[name], name, settings.max_json_depth)
        if not isinstance(value, kind):
            raise refuse(name, f"must be a JSON {noun}", value)
        check_count(name, len(value), "entries", settings.max_messages, "max_messages")  # type: ignore[arg-type]
        return value

    messages = read("messages", list, "list")
    if not messages:
        raise refuse("messages", "must have at least 1 entry", messages)
    return Chat(
        [_message(f"messages[{i}]", entry, settings) for i, entry in enumerate(messages)],
        [_with_function(f"tools[{i}]", entry) for i, entry in enumerate(read("tools", list, "list"))],
        read("chat_template_kwargs", dict, "object"),
    )


def _message(place: str, message: Any, settings: Settings) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise refuse(place, "must be an object", message)
    if message.get("role") not in _ROLES:
        raise refuse(f"{place}.role", f"must be one of {', '.join(_ROLES)}", message.get("role"))
    message = {key: value for key, value in message.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise refuse(f"{place}.tool_calls", "must be a list", calls)
        message["tool_calls"] = [_call(f"{place}.tool_calls[{i}]", c, settings) for i, c in enumerate(calls)]
    content = message.get("content", "" if message["role"] == "assistant" else None)
    return message | {"content": _content(f"{place}.content", content)}


def _content(place: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise refuse(place, "must be a string or a list of text parts", content)
    for i, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise refuse(f"{place}[{i}]", 'must be a text part, {"type": "text", "text": "..."}', part)
    return "".join(part["text"] for part in content)


def _call(place: str, call: Any, settings: Settings) -> dict[str, Any]:
    """OpenAI writes a call's arguments as a string of JSON, and templates want the object."""
    function = _with_function(place, call)["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"{place}.function.arguments", settings.max_json_depth)
    return call | {"function": function | {"arguments": arguments}}


def _with_function(place: str, entry: Any) -> dict[str, Any]:
    function = entry.get("function") if isinstance(entry, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise refuse(place, "must be an object with a function that has a name", entry)
    return entry


def check_no_chat_inputs(values: Values, source: str) -> None:
    for name in ("tools", "chat_template_kwargs"):
        if values.get(name, "").strip() not in ("", "[]", "{}"):
            raise InvalidRequest(f"{name} goes with messages, got it with {source}", name)
