"""Flags that several commands share."""

import argparse
import dataclasses
from functools import partial

from triton_tally.settings import Settings, flag, parse, variable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="127.0.0.1:8001", metavar="HOST:PORT", help="Triton's gRPC address (%(default)s)"
    )


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """A flag for each of the named settings, or for all."""
    group = parser.add_argument_group("settings", "--some-flag is also the variable TALLY_SOME_FLAG.")
    for setting in dataclasses.fields(Settings):
        if names and setting.name not in names:
            continue
        name, text = flag(setting.name), setting.metadata["help"]
        if isinstance(setting.default, bool):
            group.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        elif isinstance(setting.default, str):
            group.add_argument(name, metavar="NAME", help=text)
        else:
            reader = partial(parse, setting, source=f"{name} ({variable(setting.name)})")
            group.add_argument(name, type=reader, metavar="N", help=f"{text} ({setting.default})")


def settings_from(arguments: argparse.Namespace) -> Settings:
    """The environment's settings, overridden by the flags."""
    given = {f.name: getattr(arguments, f.name, None) for f in dataclasses.fields(Settings)}
    flags = {name: value for name, value in given.items() if value is not None}
    return dataclasses.replace(Settings.from_environment(), **flags)
