"""The `tally` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version

from triton_tally.cli.typos import StoreOnce, unknown_flags_message, warn_of_unknown_variables
from triton_tally.runtime.errors import TallyError
from triton_tally.runtime.run_files import RunFiles

COMMANDS = {
    "serve": "start Triton and the OpenAI gateway, building the engine if it is missing",
    "build-engine": "turn a model into an engine directory",
    "engines": "list or remove the engine directories on this machine",
    "export": "write a model's folders into your own Triton repository",
    "generate": "stream an answer from a running server, and show its usage",
    "batch": "run a file of OpenAI batch requests against a running gateway",
    "score": "measure the perplexity and bits per byte of texts, through a running gateway",
    "gateway": "run the OpenAI gateway alone, in front of any Tally server",
    "keys": "make, list or revoke the gateway's API keys",
    "usage": "report tokens and cost from the usage records",
    "verify": "check a running server against the tokenizer and transformers",
    "bench": "measure a running server's throughput and latency",
    "probe": "exit 0 if a request gets through every model of a running server",
    "tritonserver": "run plain tritonserver, set up to find Tally",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():  # in a log, each redraw of a progress bar is a line
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    parser = argparse.ArgumentParser(prog="tally", description="Exact token usage and logprobs on Triton.")
    if argv[:1] == ["--version"]:  # finding it takes a search of the installed packages
        print(f"tally {version('triton-tally')}")
        return 0
    parser.add_argument("--version", action="store_true", help="show Tally's version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:  # the others' imports would only slow this one down
            chosen = command
            for kind in (None, "store"):
                command.register("action", kind, StoreOnce)
            module = import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
    try:
        if argv[:1] == ["tritonserver"]:  # its flags are Triton's own
            arguments, unknown = argparse.Namespace(flags=argv[1:]), list[str]()
        else:
            arguments, unknown = parser.parse_known_args(argv)
        if argv[0] not in COMMANDS:
            parser.error(f"unrecognized arguments: {argv[0]}")
        if unknown:
            parser.error(unknown_flags_message(unknown, chosen))
        if not (RunFiles.from_environment() or "--for-serve" in argv):  # `tally serve` has warned already
            warn_of_unknown_variables(chosen)
        return module.run(arguments)
    except TallyError as error:
        print(f"tally: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
