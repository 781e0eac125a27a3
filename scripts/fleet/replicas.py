"""Replicas that share a database, each with a port and a journal that outlive it, as on machines of their own."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from testbed.serving import TALLY, LocalServer, free_ports


class Replicas:
    """Entering it starts them."""

    def __init__(self, count: int, flags: Sequence[str], database: str, folder: Path) -> None:
        self._flags, self._database, self._folder = flags, database, folder
        self._ports = free_ports(count)
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        self._servers: dict[int, LocalServer] = {}

    def __enter__(self) -> "Replicas":
        for number in range(len(self._ports)):  # in turn, since the first may have to build the engine
            self.start(number)
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers.values():
            server.stop()

    def start(self, number: int) -> None:
        flags = [*self._flags, "--require-keys", *self._storage(str(number))]
        self._servers[number] = LocalServer(*flags, openai_port=self._ports[number])
        self._servers[number].wait_until_ready()

    def drain(self, number: int) -> None:
        (process := self._servers[number].process).terminate()
        process.wait(120)

    def kill(self, number: int) -> None:
        """With `kill -9` for all of its processes, as when its machine fails."""
        server = self._servers[number]
        for process in (processes := [psutil.Process(server.process.pid), *server.family()]):
            process.kill()
        psutil.wait_procs(processes, 2)

    def running(self, number: int) -> float:
        """How many requests its engine is working on."""
        return self._servers[number].metrics()["tally_requests_running"]

    def tally(self, *arguments: str) -> str:
        """The output of a command, run as on another machine, which has none of the replicas' journals."""
        done = subprocess.run([*TALLY, *arguments, *self._storage("operator")], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout.strip()

    def _storage(self, machine: str) -> list[str]:
        return [f"--database={self._database}", f"--journal-dir={self._folder / machine}"]
