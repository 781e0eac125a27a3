"""What `tools` and `tool_choice` allow the model, and the schema that holds it to that."""

from dataclasses import dataclass
from typing import Any

from triton_tally.gateway.fields import decode_field
from triton_tally.gateway.schema import ChatRequest, Tool
from triton_tally.gateway.tools.calls import Reader
from triton_tally.gateway.tools.forced import ForcedReader
from triton_tally.gateway.tools.free import FreeReader
from triton_tally.protocol.errors import InvalidRequest, refuse

Schema = dict[str, Any]

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolPolicy:
    parameters: dict[str, Schema]  # of each tool that may be called
    forced: bool
    parallel: bool

    def reader(self) -> Reader:
        return ForcedReader() if self.forced else FreeReader(self.parameters, self.parallel)

    def schema(self, answer: Schema | None) -> Schema | None:
        """The guide for the whole text, given the one that `response_format` sets for content."""
        if not self.forced and answer is None:
            return None
        parts = {f"tool{i}": {"type": "object"} | schema for i, schema in enumerate(self.parameters.values())}
        options = [_call_schema(name, part) for name, part in zip(self.parameters, parts, strict=True)]
        if not self.forced and answer is not None:
            parts["answer"] = answer
            options.append({"$ref": "#/$defs/answer"})
        whole = options[0] if len(options) == 1 else {"anyOf": options}
        if self.forced and self.parallel:
            whole = {"type": "array", "items": whole, "minItems": 1}
        return whole | {"$defs": {name: _nested(part, f"#/$defs/{name}") for name, part in parts.items()}}


def tool_policy(request: ChatRequest) -> ToolPolicy | None:
    """None if the model is to call nothing, and so is not shown the tools."""
    tools: list[Tool] = decode_field("tools", request.tools, list[Tool]) if request.tools else []
    parameters: dict[str, Schema] = {}
    for tool in tools:
        if tool.function.name in parameters:
            raise refuse("tools", "must not repeat a name", tool.function.name)
        parameters[tool.function.name] = tool.function.parameters or _NO_PARAMETERS
    choice = request.tool_choice
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in parameters:
            raise refuse("tool_choice", "must name one of tools", name)
        return ToolPolicy({name: parameters[name]}, forced=True, parallel=False)
    if choice == "required" and not tools:
        raise InvalidRequest("tool_choice is required, but there are no tools", "tool_choice")
    if choice == "none" or not tools:
        return None
    return ToolPolicy(parameters, forced=choice == "required", parallel=request.parallel_tool_calls)


def _call_schema(name: str, part: str) -> Schema:
    return {
        "type": "object",
        "properties": {"name": {"type": "string", "enum": [name]}, "arguments": {"$ref": f"#/$defs/{part}"}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _nested(schema: Schema, root: str) -> Schema:
    """A schema that stood alone, made to stand at `root` in another: its references have to follow it."""

    def moved(node: Any) -> Any:
        if isinstance(node, list):
            return [moved(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {key: moved(value) for key, value in node.items()}
        if isinstance(target := node.get("$ref"), str) and (target == "#" or target.startswith("#/")):
            copy["$ref"] = root + target[1:]
        return copy

    return moved({key: value for key, value in schema.items() if key not in ("$id", "$schema")})
