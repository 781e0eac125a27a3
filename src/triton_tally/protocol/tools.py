"""What `tools`, `tool_choice` and `parallel_tool_calls` allow the model.

Preprocessing makes a guide of it, and the gateway reads the reply by it.
"""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from triton_tally.protocol.errors import InvalidRequest, refuse


class Function(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedChoice(msgspec.Struct, tag_field="type", tag="function"):
    function: Function


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class AllowedChoice(msgspec.Struct, tag_field="type", tag="allowed_tools"):
    allowed_tools: AllowedTools


ToolChoice = Literal["auto", "none", "required"] | NamedChoice | AllowedChoice


@dataclass(frozen=True)
class ToolPolicy:
    functions: dict[str, Function]  # those that may be called
    forced: bool = False
    parallel: bool = True
    has_format: bool = False  # an answer that is no call has a guide of its own

    @property
    def is_guided(self) -> bool:
        """Whether a guide holds the calls to the family's own syntax."""
        return self.forced or self.has_format or any(function.strict for function in self.functions.values())


def tool_policy(tools: list[Tool], choice: ToolChoice, *, parallel: bool, has_format: bool) -> ToolPolicy | None:
    """None if the model is to call nothing, and so is not shown the tools."""
    functions: dict[str, Function] = {}
    for tool in tools:
        if not tool.function.name or tool.function.name in functions:
            raise refuse("tools", "must not repeat a name or leave one empty", tool.function.name)
        functions[tool.function.name] = tool.function
    if isinstance(choice, NamedChoice):
        return ToolPolicy(_chosen(functions, [choice]), forced=True, parallel=False)
    if isinstance(choice, AllowedChoice):
        functions, choice = _chosen(functions, choice.allowed_tools.tools), choice.allowed_tools.mode
    if choice == "required" and not functions:
        raise InvalidRequest("tool_choice is required, but there are no tools", "tool_choice")
    if choice == "none" or not functions:
        return None
    return ToolPolicy(functions, choice == "required", parallel, has_format)


def _chosen(functions: dict[str, Function], choices: list[NamedChoice]) -> dict[str, Function]:
    names = [choice.function.name for choice in choices]
    for name in names:
        if name not in functions:
            raise refuse("tool_choice", "must name one of tools", name)
    return {name: functions[name] for name in names}
