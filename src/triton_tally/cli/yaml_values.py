"""Reading a YAML file that a person wrote, with errors that name the line.

Every scalar stays text until its key says what it is, so that `name: no` and `gpus: 0` mean what they look like.
`${NAME}` in a value is that environment variable, and `$${` is the text `${`.
"""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from triton_tally.runtime.errors import TallyError
from triton_tally.runtime.files import read_text
from triton_tally.settings import suggestion

_NOTHING = ("", "~", "null")
_MERGE_KEY = "<<"
# The escape, a variable, and two mistakes that must not become a key's text: `${NAME:-default}` and a lone `$NAME`.
_DOLLAR = re.compile(r"\$\$\{|\$\{(\w+)\}|\$\{|^\$[A-Z_][A-Z0-9_]*$")

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    file: Path
    key: str
    line: int
    node: yaml.Node

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def subject(self) -> str:
        return f"{self.place}: {self.key}"

    def error(self, rest: str) -> TallyError:
        return TallyError(f"{self.subject} {rest}.")

    def text(self) -> str:
        return _DOLLAR.sub(self._expanded, self._written())

    def parsed(self, parse: Callable[[str, str], T]) -> T:
        """`parse` gets the text and the subject. Its error shows `${NAME}` for a variable, which may hold a secret."""
        text = self.text()
        try:
            return parse(text, self.subject)
        except TallyError as error:
            raise TallyError(str(error).replace(repr(text), repr(self._written()))) from None

    def choice(self, choices: list[str]) -> str:
        if (text := self.text()) not in choices:
            hint = suggestion(text, choices)
            raise TallyError(f"{self.subject} must be one of {', '.join(choices)}, got {self._written()!r}.{hint}")
        return text

    def path(self, text: str | None = None) -> str:
        """The value, or this part of it, as a path from the file's own folder."""
        text = self.text() if text is None else text
        return text and os.path.abspath(self.file.parent / os.path.expanduser(text))

    def hub_id_or_path(self, text: str | None = None) -> str:
        text = self.text() if text is None else text
        return self.path(text) if text.startswith((".", "/", "~")) or os.path.isdir(self.path(text)) else text

    def sequence(self) -> "list[Value]":
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.error("must be a list, with a dash before each entry")
        return [self._child(f"entry {n} of {self.key}", node, node) for n, node in enumerate(self.node.value, 1)]

    def one_or_more(self) -> "list[Value]":
        return self.sequence() if isinstance(self.node, yaml.SequenceNode) else [self]

    def mapping(self, known: Collection[str] | None = None, never_empty: Collection[str] = ()) -> "dict[str, Value]":
        """Its keys that have a value. One of the `known` may be spelt with dashes, as its flag is."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("must have lines of the form `key: value`")
        values: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = self._child("a key", key_node, key_node)._written()
            value = self._child(key, key_node, node)
            key = key if known is None else key.replace("-", "_")
            if known is not None and key not in (*known, _MERGE_KEY):
                raise TallyError(f"{value.subject} is not a known key.{suggestion(key, known)}")
            if key in values:
                raise value.error(f"is given on line {values[key].line} too: keep one of the two")
            if key in never_empty and value._is_nothing():
                raise value.error("is empty: give it a value, in quotes if need be, or leave the line out")
            values[key] = value
        merged: dict[str, Value] = {}
        for source in values.pop(_MERGE_KEY).one_or_more() if _MERGE_KEY in values else ():
            if source.node.start_mark.index <= self.node.start_mark.index < source.node.end_mark.index:
                raise source.error("must not merge what it is a part of")
            merged = source.mapping(known, never_empty) | merged
        return {key: value for key, value in (merged | values).items() if not value._is_nothing()}

    def _written(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.error(f"must be a single value, got a {self.node.id}")  # type: ignore[attr-defined]
        return self.node.value.strip()

    def _expanded(self, dollar: re.Match[str]) -> str:
        if dollar[0] == "$${":
            return "${"
        if not (name := dollar[1]):
            raise self.error("must write a variable as ${NAME}, and the text ${ as $${")
        if not (text := os.environ.get(name, "").strip()):
            raise self.error(f"needs the variable {name}, which is unset or empty")
        return text

    def _is_nothing(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style and self.node.value in _NOTHING

    def _child(self, key: str, start: yaml.Node, node: yaml.Node) -> "Value":
        return Value(self.file, key, start.start_mark.line + 1, node)


def read_yaml(file: Path) -> Value:
    text = read_text(file)
    try:
        node = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub("(?<=undefined alias) .*", "", str(error.problem))  # it may be a secret that starts with *
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise TallyError(f"{file}, line {line}: this is not valid YAML ({problem}).{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise TallyError(f"{file} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if node is None:
        raise TallyError(f"{file} is empty.")
    return Value(file, "the file", 1, node)
