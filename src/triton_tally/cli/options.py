"""Flags that several commands share."""

import argparse
import dataclasses
import os
from functools import partial
from typing import Any

from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings, flag, parse, variable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="127.0.0.1:8001", metavar="HOST:PORT", help="Triton's gRPC address (%(default)s)"
    )


def add_name(parser: argparse.ArgumentParser, default: str = "by default the first model") -> None:
    parser.add_argument("--name", help=f"one of the server's models or adapters; {default}")


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """A flag for each of the named settings, or for all."""
    group = parser.add_argument_group("settings", "--some-flag is also the variable TALLY_SOME_FLAG.")
    for setting in dataclasses.fields(Settings):
        if names and setting.name not in names:
            continue
        name, text = flag(setting.name), setting.metadata["help"]
        reader = partial(parse, setting, source=f"{name} ({variable(setting.name)})")
        if choices := setting.metadata["choices"]:
            group.add_argument(name, type=reader, metavar="|".join(choices), help=f"{text} ({setting.default})")
        elif isinstance(setting.default, bool):
            group.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        elif isinstance(setting.default, str | tuple):
            action = "append" if setting.default == () else "store"
            group.add_argument(name, action=action, metavar=setting.metadata["form"] or "NAME", help=text)
        else:
            group.add_argument(name, type=reader, metavar="N", help=f"{text} ({setting.default})")


def settings_from(arguments: argparse.Namespace) -> Settings:
    """The environment's settings, overridden by the flags."""
    return dataclasses.replace(Settings.from_environment(), **flagged_settings(arguments))


def flagged_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {f.name: getattr(arguments, f.name, None) for f in dataclasses.fields(Settings)}
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in given.items() if value is not None
    }


def add_api_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", metavar="KEY", help="for the gateway; TALLY_API_KEY keeps it out of `ps`")


def api_key_from(arguments: argparse.Namespace) -> str:
    if (given := arguments.api_key) is None:
        return os.environ.get("TALLY_API_KEY", "").strip()
    if not given.strip():  # most likely an unset shell variable, which must not leave the door open
        raise TallyError("--api-key is empty: give a key, or leave the flag out.")
    return given.strip()
