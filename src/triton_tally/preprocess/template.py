"""Chat templates, in Jinja's sandbox, with what transformers offers them.

transformers itself would bring PyTorch into the stub: several seconds and some 400 MB.
"""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from triton_tally.files import read_text
from triton_tally.preprocess.chat import Chat
from triton_tally.protocol.errors import InvalidRequest, TallyError, refuse
from triton_tally.store.directory import Manifest


class ChatTemplate:
    def __init__(self, manifest: Manifest, file: str) -> None:
        self._model, self._special_tokens = manifest.model, manifest.special_tokens
        self._sources = {"default": read_text(file)} if file else manifest.chat_templates
        environment = _environment()
        try:
            self._templates = {name: environment.from_string(text) for name, text in self._sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise TallyError(
                f"The chat template of {file or self._model} is broken at line {error.lineno}: {error.message}"
            ) from None

    def render(self, chat: Chat) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InvalidRequest(
                f"messages needs a chat template, and {self._model} has none: "
                "start the server with --chat-template FILE, or send the prompt as text",
                "messages",
            )
        if taken := chat.variables.keys() & {"messages", "tools", *self._special_tokens}:
            raise refuse("chat_template_kwargs", "must not set messages, tools or special tokens", min(taken))
        source, messages = self._sources[name], chat.messages
        if "developer" not in source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        variables = {"add_generation_prompt": True, **chat.variables, **self._special_tokens, "messages": messages}
        text = self._run(name, variables | {"tools": chat.tools or None})
        if chat.tools and text == self._run(name, variables | {"tools": None}):
            raise self._ignores("tools", "tools")
        if "tool" not in source and any("tool_calls" in message for message in messages):
            raise self._ignores("messages", "tool_calls")
        return text

    def _run(self, name: str, variables: dict[str, Any]) -> str:
        try:
            return self._templates[name].render({"documents": None} | variables)
        except Exception as error:  # a template is a program, and fails in any way that Python can
            raise InvalidRequest(f"messages do not suit the chat template: {error}", "messages") from None

    def _ignores(self, field: str, what: str) -> InvalidRequest:
        return InvalidRequest(
            f"{what} would be dropped, because the chat template of {self._model} ignores them: "
            "start the server with a --chat-template that shows them to the model",
            field,
        )


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training masks. Here it only has to pass its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
