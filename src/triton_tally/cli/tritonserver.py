"""`tally tritonserver FLAGS`: the real server with no supervisor, set up so that its stubs find Tally."""

import argparse
import os

from triton_tally.runtime.paths import ascii_name
from triton_tally.server import scratch
from triton_tally.server.binary import find_tritonserver, with_stack
from triton_tally.settings import Settings
from triton_tally.triton.exported import model_repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed on to tritonserver")


def run(arguments: argparse.Namespace) -> int:
    binary, flags = find_tritonserver(), arguments.flags
    command = [*binary.command, *flags]
    if not any(flag.startswith(("--model-repo", "--model-store")) for flag in flags):
        command.append(f"--model-repository={ascii_name(model_repository())}")
    if not any("shm-region-prefix-name" in flag for flag in flags):
        files, lock = scratch.claim()
        os.set_inheritable(lock, True)  # the server holds it from here on
        command.append(f"--backend-config=python,shm-region-prefix-name={files.name}_")
    command = with_stack(command, Settings.from_environment().max_body_bytes)
    os.execve(command[0], command, binary.environment)
