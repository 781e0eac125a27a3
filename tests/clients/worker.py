"""Calls into a client's environment."""

import json
import select
import subprocess

import pytest

from tests.harness import ROOT

SECONDS = 180  # for a first call too, which imports the client on a busy machine


class Raised(Exception):
    """The client raised: its exception's type and message."""


class Worker:
    """`worker("module.function", ...)` calls into `tests.clients.calls`."""

    def __init__(self, folder, variables):
        self.folder, self._variables, self._process = folder, variables, None

    def __call__(self, target, *arguments, **options):
        self._process = self._process or subprocess.Popen(
            [self.folder / "bin" / "python", "-m", "tests.clients.calls"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._variables,
            cwd=ROOT,
            text=True,
        )
        print(json.dumps([target, arguments, options]), file=self._process.stdin, flush=True)
        answered, _, _ = select.select([self._process.stdout], [], [], SECONDS)
        if not (line := answered and self._process.stdout.readline()):
            self.stop()
            pytest.fail(f"{target} {'killed its process' if answered else f'hung for {SECONDS} s'}")
        reply = json.loads(line)
        if "error" in reply:
            raise Raised(reply["error"])
        return reply["result"]

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None
