"""`tally serve --config FILE`: the settings, and the models to serve.

A flag wins over a variable, that over a model's entry, and that over the top of the file. Each value is read as its
flag is, and not by YAML's rules, so that `name: no` and `gpus: 0` mean what they look like. `${NAME}` in a value is
that environment variable, and `$${` is the text `${`.
"""

import argparse
import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from triton_tally.cli.options import settings_among, warn
from triton_tally.protocol.model_names import suits_a_folder
from triton_tally.runtime.errors import TallyError, first_line
from triton_tally.runtime.files import read_text
from triton_tally.settings import (
    RETRIEVAL_SETTINGS,
    SERVER_SETTINGS,
    SETTINGS,
    Settings,
    flag,
    parse_boolean,
    parse_choice,
    read_variables,
    suggestion,
    variable,
)
from triton_tally.usage import prices

Flags = dict[str, argparse.Action]

_SQLITE = "sqlite:///"
_OF_ONE_MODEL = ("model", "revision", "engine_dir", "served_model_name", "lora")
_OF_ALL_MODELS = (*SERVER_SETTINGS, *RETRIEVAL_SETTINGS)
# The escape, a variable, and two mistakes that must not become a key's text: `${NAME:-default}` and a lone `$NAME`.
_DOLLAR = re.compile(r"\$\$\{|\$\{(\w+)\}|\$\{|^\$[A-Z_][A-Z0-9_]*$")


@dataclass(frozen=True)
class Value:
    """A part of the file, with the key and the line that its errors name."""

    file: Path
    key: str
    line: int
    node: yaml.Node

    @property
    def source(self) -> str:
        return f"{self.file}, line {self.line}: {self.key}"

    def error(self, rest: str) -> TallyError:
        return TallyError(f"{self.source} {rest}.")

    def text(self, strip: bool = True) -> str:
        return _DOLLAR.sub(self._expanded, self._written(strip))

    def parsed(self, parse: Callable[..., Any], **options: Any) -> Any:
        """An error shows `${NAME}` for a variable, which may hold a secret."""
        text = self.text()
        try:
            return parse(text, source=self.source, **options)
        except TallyError as error:
            raise TallyError(str(error).replace(repr(text), repr(self._written()))) from None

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

    def mapping(self, known: Collection[str] | None = None) -> "dict[str, Value]":
        """Its keys that have a value. One of the `known` may be spelt with dashes, as its flag is."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("must have lines of the form `key: value`")
        values: dict[str, Value] = {}
        for key, node in self.node.value:
            written = self._child("a key", key, key)._written()
            name, value = written if known is None else written.replace("-", "_"), self._child(written, key, node)
            if known is not None and name not in (*known, "<<"):
                raise TallyError(f"{value.source} is not a known key.{suggestion(name, known)}")
            if name in values:
                raise value.error(f"is given on line {values[name].line} too: keep one of the two")
            if known and name == "api_key" and value._is_null():  # as with a secret that starts with #
                raise value.error("is empty: give it a value, in quotes if need be, or leave the line out")
            values[name] = value
        for merged in values.pop("<<").one_or_more() if "<<" in values else ():
            if merged.node.start_mark.index <= self.node.start_mark.index < merged.node.end_mark.index:
                raise merged.error("must not merge what it is a part of")
            values = merged.mapping(known) | values
        return {name: value for name, value in values.items() if not value._is_null()}

    def _written(self, strip: bool = True) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.error(f"must be a single value, got a {self.node.id}")  # type: ignore[attr-defined]
        return self.node.value.strip() if strip else self.node.value

    def _expanded(self, dollar: re.Match[str]) -> str:
        if dollar[0] == "$${":
            return "${"
        if not (name := dollar[1]):
            raise self.error("must write a variable as ${NAME}, and the text ${ as $${")
        if not (text := os.environ.get(name, "").strip()):
            raise self.error(f"needs the variable {name}, which is unset or empty")
        return text

    def _is_null(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style and self.node.value in ("", "~", "null")

    def _child(self, key: str, start: yaml.Node, node: yaml.Node) -> "Value":
        return Value(self.file, key, start.start_mark.line + 1, node)


def _read_yaml(file: Path) -> Value:
    try:
        node = yaml.compose(read_text(file), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub("(?<=undefined alias) .*", "", str(error.problem))  # it may be a secret that starts with *
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise TallyError(f"{file}, line {line}: this is not valid YAML ({problem}).{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise TallyError(f"{file} is not valid YAML: {first_line(error)}.") from None
    if node is None:
        raise TallyError(f"{file} is empty.")
    return Value(file, "the file", 1, node)


@dataclass(frozen=True)
class ModelEntry:
    name: str  # empty for a single model that was given none
    model: str | None  # None leaves it to `settings.engine_dir`, and then to what bare `tally serve` serves
    engine: str
    settings: Settings
    revision: str | None


def _entry(values: dict[str, Any]) -> ModelEntry:
    settings, engine = settings_among(values), values.get("engine", "auto")
    return ModelEntry(settings.served_model_name, values.get("model"), engine, settings, values.get("revision"))


def read_config(path: str | Path, parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[ModelEntry]:
    """The file's models. The top of the file also fills what flags and variables leave unset in `arguments`."""
    flags = {action.dest: action for action in parser._actions if action.dest not in ("help", "config")}
    keys = _read_yaml(Path(path)).mapping([*flags, "adapters", "models"])
    top, typed = _values(keys, flags), _typed(arguments, flags)
    given = read_variables() | typed
    if os.environ.get("TALLY_API_KEY", "").strip():
        top.pop("api_key", None)
    if given.keys() & {"model", "engine_dir"}:  # either one replaces the file's choice of model
        top = {name: value for name, value in top.items() if name not in ("model", "revision", "engine_dir")}
    vars(arguments).update(top | given)
    if "models" not in keys:
        return [_entry(top | given)]
    for name in (*_OF_ONE_MODEL, "adapters"):
        if name in keys:
            raise keys[name].error("belongs to one model: move it into an entry of models")
        if name in typed:
            raise keys["models"].error(f"names the models, so {flag(name)} has to go into one of its entries")
        if given.pop(name, None) is not None:
            warn(f"{variable(name)} is ignored, because the config file names the models.")
    return _entries(keys["models"], flags, top, given)


def check_model_name(name: str, source: str) -> None:
    """The name becomes that of folders in a Triton repository, and part of URLs."""
    if not suits_a_folder(name):
        raise TallyError(
            f"{source} must be up to 64 letters, digits, '_', '-' and '.', starting with a letter or digit, "
            f"got {name!r}."
        )


def _typed(arguments: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    """The flags that are on the command line, even if with their default value."""
    values, stored = vars(arguments), getattr(arguments, "typed", ())
    return {name: values[name] for name, action in flags.items() if name in stored or values[name] != action.default}


def _entries(models: Value, flags: Flags, top: dict[str, Any], given: dict[str, Any]) -> list[ModelEntry]:
    entries, names = [], set()
    for item in models.sequence():
        keys = item.mapping([*SETTINGS, "name", "model", "revision", "engine", "adapters"])
        if misplaced := next((name for name in _OF_ALL_MODELS if name in keys), None):
            raise keys[misplaced].error("is shared by all models: move it to the top of the file")
        if ("name" in keys) == ("served_model_name" in keys):
            raise item.error("must have one name")
        if ("model" in keys) == ("engine_dir" in keys):
            raise item.error("must have either model or engine_dir")
        keys["served_model_name"] = keys.get("name") or keys["served_model_name"]
        keys["served_model_name"].parsed(check_model_name)
        entries.append(entry := _entry(top | _values(keys, flags) | given))
        for name in (entry.name, *entry.settings.adapters):  # the gateway's `model` picks among them all
            if name in names:
                raise item.error(f"uses the name {name}, which a model or an adapter has already")
            names.add(name)
    if not entries:
        raise models.error("must have at least 1 entry")
    return entries


def _values(keys: dict[str, Value], flags: Flags) -> dict[str, Any]:
    values = {name: _value(flags[name], value) for name, value in keys.items() if name in flags}
    if "adapters" in keys:
        adapters = [f"{name}={value.hub_id_or_path()}" for name, value in keys["adapters"].mapping().items()]
        values["lora"] = [*values.get("lora", ()), *adapters]
    return values


def _value(action: argparse.Action, value: Value) -> Any:
    match action.metavar:
        case "FILE" | "DIR":
            return value.path()
        case "HUB_ID_OR_DIR":
            return value.hub_id_or_path()
        case "URL" if value.text().startswith(_SQLITE):
            return _SQLITE + value.path(value.text().removeprefix(_SQLITE))
        case "LIST":
            return ",".join(item.text() for item in value.one_or_more())
        case "JSON" if isinstance(value.node, yaml.MappingNode):
            return json.dumps({name: item.text(strip=False) for name, item in value.mapping().items()})
        case "NAME=PATH":
            pairs = [(item, *item.text().partition("=")) for item in value.one_or_more()]
            return [f"{name}{sign}{path and item.hub_id_or_path(path)}" for item, name, sign, path in pairs]
        case "PRICES":
            given = value.mapping(prices.NAMES)
            return ",".join(f"{name}={prices.plain(p.parsed(prices.read_price))}" for name, p in given.items())
    if action.choices:
        return value.parsed(parse_choice, choices=action.choices)
    if action.nargs == 0:
        return value.parsed(parse_boolean)
    return value.parsed(action.type) if callable(action.type) else value.text()
