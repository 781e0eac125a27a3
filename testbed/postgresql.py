"""A real PostgreSQL of its own, on a free port, for the tests and the soak."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg

from testbed.serving import free_ports, wait_for


def find_programs() -> Path | None:
    """The folder with `initdb`, which Debian keeps off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("initdb") or next(reversed(debian), None)
    return Path(found).resolve().parent if found else None


class PostgreSQL:
    """Entering it starts it. `stop` and `start` keep its data and its port."""

    def __init__(self) -> None:
        if (programs := find_programs()) is None:
            raise RuntimeError("PostgreSQL is not installed: its Debian package is postgresql")
        self._programs, (self._port,), self._numbers = programs, free_ports(1), count()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self._folder = tempfile.mkdtemp(prefix="tally-postgresql-")
        self._process: subprocess.Popen | None = None

    def __enter__(self) -> "PostgreSQL":
        if self._user:
            shutil.chown(self._folder, self._user)
        options = ["--username=tally", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        command = [str(self._programs / "initdb"), self._folder, *options]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        command = [str(self._programs / "postgres"), "-D", self._folder, "-p", str(self._port), "-h127.0.0.1", "-k", ""]
        log = Path(self._folder, "server.log")
        with log.open("w") as file:
            process = self._process = subprocess.Popen(command, user=self._user, cwd="/", stderr=file)
        with suppress(TimeoutError):
            wait_for(lambda: process.poll() is not None or self._answers())
        if not self._answers():
            raise RuntimeError(f"PostgreSQL did not start. Its log:\n{log.read_text()}")

    def stop(self) -> None:
        """An immediate shutdown, which is a crash to its clients and to its next start."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def new_database(self) -> str:
        """Its URL."""
        name = f"usage{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name: str) -> str:
        return f"postgresql://tally:unchecked@127.0.0.1:{self._port}/{name}"

    def _answers(self) -> bool:
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
