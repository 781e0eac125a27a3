"""Flags that several commands share."""

import argparse
import math
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from triton_tally.runtime.errors import TallyError
from triton_tally.settings import SETTINGS, Settings, flag, parse, parse_number, read_variables, variable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def add_number(
    parser: argparse.ArgumentParser,
    name: str,
    text: str,
    default: int | None = None,
    least: int = 1,
    most: float = math.inf,
) -> None:
    reader = partial(parse_number, source=name, kind=int, minimum=least, maximum=most)
    shown = text if default is None else f"{text} ({default})"
    parser.add_argument(name, type=reader, default=default, metavar="N", help=shown)


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="127.0.0.1:8001", metavar="HOST:PORT", help="Triton's gRPC address (%(default)s)"
    )


def add_name(parser: argparse.ArgumentParser, default: str = "by default the first model") -> None:
    parser.add_argument("--name", help=f"one of the server's models or adapters; {default}")


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """A flag for each of the named settings, or for all."""
    group = parser.add_argument_group("settings", "--some-flag is also the variable TALLY_SOME_FLAG.")
    for name in names or SETTINGS:
        default, rules = SETTINGS[name].default, SETTINGS[name].metadata
        if isinstance(default, bool):
            group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=rules["help"])
        elif rules["choices"] or isinstance(default, int | float):
            reader, form = partial(parse, name, source=f"{flag(name)} ({variable(name)})"), "|".join(rules["choices"])
            group.add_argument(flag(name), type=reader, metavar=form or "N", help=f"{rules['help']} ({default})")
        else:
            action = "append" if default == () else "store"
            group.add_argument(flag(name), action=action, metavar=rules["form"] or "NAME", help=rules["help"])


def settings_from(arguments: argparse.Namespace) -> Settings:
    """The environment's settings, overridden by the flags."""
    return settings_among(
        read_variables() | {name: value for name, value in vars(arguments).items() if value is not None}
    )


def settings_among(values: Mapping[str, Any]) -> Settings:
    given = {name: value for name, value in values.items() if name in SETTINGS}
    given["lora"] = tuple(given.get("lora", ()))
    return Settings(**given)


def add_api_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", metavar="KEY", help="for the gateway; TALLY_API_KEY keeps it out of `ps`")


def api_key_from(arguments: argparse.Namespace) -> str:
    if (given := arguments.api_key) is None:
        return os.environ.get("TALLY_API_KEY", "").strip()
    if not given.strip():  # most likely an unset shell variable, which must not leave the door open
        raise TallyError("--api-key is empty: give a key, or leave the flag out.")
    return given.strip()
