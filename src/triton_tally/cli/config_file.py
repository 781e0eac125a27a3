"""`tally serve --config FILE`: the settings, and the models to serve.

A flag wins over a variable, that over a model's entry, and that over the top of the file.
"""

import argparse
import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import Any

from triton_tally.cli.options import flagged_settings
from triton_tally.cli.typos import typed_flags, warn
from triton_tally.cli.yaml_values import Value, read_yaml
from triton_tally.engines.registry import ENGINES
from triton_tally.protocol.model_names import suits_a_folder
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import SERVER_SETTINGS, Settings, flag, parse, parse_boolean, variable
from triton_tally.usage import prices

_SETTINGS = {setting.name: setting for setting in dataclasses.fields(Settings)}
_SQLITE = "sqlite:///"
_OF_ONE_MODEL = ("model", "revision", "engine_dir", "served_model_name", "lora")
_OF_ALL_MODELS = (*SERVER_SETTINGS, "embedding_model", "embedding_price")


@dataclasses.dataclass(frozen=True)
class ModelEntry:
    name: str  # empty for a single model that was given none
    model: str | None  # None leaves it to `settings.engine_dir`, and then to what bare `tally serve` serves
    engine: str
    settings: Settings
    revision: str | None = None


def read_config(path: str | Path, parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[ModelEntry]:
    """The file's models. The top of the file also fills what flags and variables leave unset in `arguments`."""
    flags = {action.dest: action for action in parser._actions if action.dest not in ("help", "config", *_SETTINGS)}
    keys = read_yaml(Path(path)).mapping([*_SETTINGS, *flags, "adapters", "models"], never_empty=["api_key"])
    top = _settings(keys) | {name: _flag_value(flags[name], keys[name]) for name in keys if name in flags}
    given = _given(arguments, flags)
    if given.keys() & {"model", "engine_dir"}:  # either one replaces the file's choice of model
        top = {name: value for name, value in top.items() if name not in ("model", "revision", "engine_dir")}
    if "models" in keys:
        _check_beside_models(keys, flagged_settings(arguments).keys() | typed_flags(arguments, flags))
        entries = _entries(keys["models"], top, {name: given[name] for name in given if name not in _OF_ONE_MODEL})
    else:
        entries = [_entry(top | given)]
    for name in top.keys() - given.keys():
        setattr(arguments, name, top[name])
    return entries


def check_model_name(name: str, source: str) -> None:
    """The name becomes that of folders in a Triton repository, and part of URLs."""
    if not suits_a_folder(name):
        raise TallyError(
            f"{source} must be up to 64 letters, digits, '_', '-' and '.', starting with a letter or digit, "
            f"got {name!r}."
        )


def _given(arguments: argparse.Namespace, flags: dict[str, argparse.Action]) -> dict[str, Any]:
    """What the variables and the flags say."""
    environment = Settings.from_environment()
    variables = {name: getattr(environment, name) for name in _SETTINGS if os.environ.get(variable(name))}
    if key := os.environ.get("TALLY_API_KEY"):
        variables["api_key"] = key
    typed = {name: getattr(arguments, name) for name in typed_flags(arguments, flags)}
    return variables | flagged_settings(arguments) | typed


def _check_beside_models(keys: dict[str, Value], typed: set[str]) -> None:
    for name in (*_OF_ONE_MODEL, "adapters"):
        if name in keys:
            raise keys[name].error("belongs to one model: move it into an entry of models")
        if name in typed:
            raise keys["models"].error(f"names the models, so {flag(name)} has to go into one of its entries")
        if name in _SETTINGS and os.environ.get(variable(name)):
            warn(f"{variable(name)} is ignored, because the config file names the models.")


def _entries(models: Value, top: dict[str, Any], given: dict[str, Any]) -> list[ModelEntry]:
    entries, names = [], set()
    for item in models.sequence():
        keys = item.mapping([*_SETTINGS, "name", "model", "revision", "engine", "adapters"])
        if misplaced := next((name for name in _OF_ALL_MODELS if name in keys), None):
            raise keys[misplaced].error("is shared by all models: move it to the top of the file")
        if ("name" in keys) == ("served_model_name" in keys):
            raise item.error("must have one name")
        if ("model" in keys) == ("engine_dir" in keys):
            raise item.error("must have either model or engine_dir")
        (public_name := keys.get("name") or keys["served_model_name"]).parsed(check_model_name)
        own = _settings(keys) | {"served_model_name": public_name.text()}
        if "model" in keys:
            own["model"] = keys["model"].hub_id_or_path()
        if "revision" in keys:
            own["revision"] = keys["revision"].text()
        if "engine" in keys:
            own["engine"] = keys["engine"].choice(["auto", *ENGINES])
        entries.append(entry := _entry(top | own | given))
        for name in (entry.name, *entry.settings.adapters):  # the gateway's `model` picks among them all
            if name in names:
                raise item.error(f"uses the name {name}, which a model or an adapter has already")
            names.add(name)
    if not entries:
        raise models.error("must have at least 1 entry")
    return entries


def _entry(values: dict[str, Any]) -> ModelEntry:
    settings = Settings(**{name: value for name, value in values.items() if name in _SETTINGS})
    model, engine = values.get("model"), values.get("engine", "auto")
    return ModelEntry(settings.served_model_name, model, engine, settings, values.get("revision"))


def _settings(keys: dict[str, Value]) -> dict[str, Any]:
    settings = {name: _setting_value(_SETTINGS[name], value) for name, value in keys.items() if name in _SETTINGS}
    if "adapters" in keys:
        adapters = [f"{name}={value.hub_id_or_path()}" for name, value in keys["adapters"].mapping().items()]
        settings["lora"] = (*settings.get("lora", ()), *adapters)
    return settings


def _setting_value(setting: "dataclasses.Field[Any]", value: Value) -> Any:
    form = setting.metadata["form"]
    if form == "NAME=PATH":
        pairs = [(item, *item.text().partition("=")) for item in value.one_or_more()]
        return tuple(f"{name}{sign}{path and item.hub_id_or_path(path)}" for item, name, sign, path in pairs)
    if form == "PRICES":
        given = value.mapping(prices.NAMES)
        return ",".join(f"{name}={prices.plain(p.parsed(prices.read_price))}" for name, p in given.items())
    if form == "URL" and (file := value.text().removeprefix(_SQLITE)) != value.text():
        return _SQLITE + value.path(file)
    if form == "LIST":
        return ",".join(item.text() for item in value.one_or_more())
    if form in ("FILE", "DIR"):
        return value.path()
    if form == "HUB_ID_OR_DIR":
        return value.hub_id_or_path()
    return value.parsed(partial(parse, setting))


def _flag_value(action: argparse.Action, value: Value) -> Any:
    if action.dest == "model":
        return value.hub_id_or_path()
    if action.choices:
        return value.choice(list(action.choices))
    if action.nargs == 0:
        return value.parsed(parse_boolean)
    return value.parsed(_whole_number) if action.type is int else value.text()


def _whole_number(text: str, source: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise TallyError(f"{source} must be a whole number, got {text!r}.") from None
