"""Messages for flags and variables that would otherwise be dropped without a word."""

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from triton_tally.settings import Settings, flag, suggestion, variable

_OTHER_VARIABLES = ("TALLY_API_KEY", "TALLY_HOME")
# Kubernetes sets these in every pod of a namespace that has a Service named tally.
_SERVICE_LINK = re.compile(r"TALLY_(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)=.*|TALLY_PORT=tcp://.*")


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)


class StoreOnce(argparse.Action):
    """argparse's `store`, which also notes that the flag was typed, and warns if that is the second time."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, *_: Any) -> None:
        typed = vars(namespace).setdefault("typed", set())
        if self.dest in typed:
            several = self.dest in ("model", "engine_dir", "served_model_name")
            is_list = self.nargs in ("+", "*") or self.metavar == "LIST"
            advice = "List several models in a --config file" if several else "Give it once"
            advice = "Give all its values after one flag" if is_list else advice
            warn(f"{self.option_strings[0]} is given more than once, and only the last counts. {advice}.")
        typed.add(self.dest)
        setattr(namespace, self.dest, values)


def typed_flags(arguments: argparse.Namespace, actions: Mapping[str, argparse.Action]) -> set[str]:
    """Those of these flags that are on the command line, even if with their default value."""
    typed = getattr(arguments, "typed", ())
    return {name for name, action in actions.items() if name in typed or getattr(arguments, name) != action.default}


def unknown_flags_message(unknown: list[str], parser: argparse.ArgumentParser) -> str:
    flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    hints = (suggestion(word, parser._option_string_actions) for word in flags)
    return f"unrecognized arguments: {' '.join(unknown)}.{''.join(hints)}"


def warn_of_unknown_variables(parser: argparse.ArgumentParser) -> None:
    known = [*(variable(setting.name) for setting in dataclasses.fields(Settings)), *_OTHER_VARIABLES]
    by_ending = [name.removeprefix("TALLY_") for name in known]  # the shared start would make any two look alike
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith("TALLY_") or name in known or _SERVICE_LINK.fullmatch(f"{name}={value}"):
            continue
        ending = name[len("TALLY_") :]
        hint = suggestion(ending, by_ending).replace("mean ", "mean TALLY_")
        if variable(ending) not in known and flag(ending.lower()) in parser._option_string_actions:
            hint = f" Use the flag {flag(ending.lower())}."
        warn(f"{name} is not a variable that Tally reads.{hint}")
