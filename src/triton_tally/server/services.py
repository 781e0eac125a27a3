"""The two services that `tally serve` runs: how each is started, and how its trouble shows."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import urllib.request
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from triton_tally.protocol.errors import TallyError
from triton_tally.server.binary import Tritonserver, model_repository
from triton_tally.server.child import Child, is_alive
from triton_tally.server.scratch import Scratch
from triton_tally.settings import DRAIN_VARIABLE, Settings

# What Triton says without a GPU, and of a signal. The library's own complaints about CUDA do not match.
_HARMLESS = re.compile(
    r"$|Error: Failed to initialize NVML|Signal \("
    r"|[WE]\d{4} .*(CUDA driver|pinned (system )?memory|CUDA memory pool|DCGM)"
)
_TRITON_LINE = re.compile(r"[IWE]\d{4} |At:$|  \S.*\(\d+\): |error: creating server")
_LOAD_FAILURE = re.compile(r"failed to load '(\w+)' version \d+: \w[\w ]*: (?:TallyError: )?(.*?)(?:\\n\\nAt:.*)?\"?$")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Address:
    flag: str
    host: str
    port: int

    def __str__(self) -> str:
        """As a client on this machine reaches it."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    def check_free(self) -> None:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            socket.create_server((self.host, self.port), family=family).close()
        except (OSError, OverflowError) as error:
            cause = str(getattr(error, "strerror", None) or error).split(" (")[0].lower()
            raise TallyError(
                f"Cannot listen on port {self.port} of {self.host} ({cause}): choose another with {self.flag}."
            ) from None


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    """A route's JSON, or None if it does not answer well."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with _DIRECT.open(url, data, timeout=2) as reply:
            return json.loads(reply.read() or b"{}")
    except (OSError, ValueError):
        return None


class Service(ABC):
    name: str

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._command, self._environment = command, environment
        self._child: Child | None = None

    def start(self) -> None:
        self._child = Child(self._command, self._environment, self._log)

    def stop(self, seconds: float = 0) -> None:
        if self._child:
            self._child.stop(seconds)

    def trouble(self) -> str | None:
        ending = self._child and self._child.ending()
        return f"{self.name} {ending}" if ending else None

    @abstractmethod
    def is_ready(self) -> bool: ...

    def _log(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class Gateway(Service):
    name = "the gateway"

    def __init__(self, address: Address, grpc: Address, environment: dict[str, str]) -> None:
        flags = ["--url", str(grpc), "--host", address.host, "--openai-port", str(address.port)]
        super().__init__([sys.executable, "-m", "triton_tally", "gateway", *flags], environment)
        self._address = address

    def is_ready(self) -> bool:
        return ask(f"http://{self._address}/health") is not None

    def begin_shutdown(self) -> None:
        if self._child:
            self._child.process.terminate()

    def _log(self, line: str) -> None:
        if not line.startswith("Gateway on "):  # the ready message says so
            super()._log(line)


class Triton(Service):
    name = "tritonserver"

    def __init__(
        self, binary: Tritonserver, addresses: dict[str, Address], settings: Settings, scratch: Scratch, verbose: bool
    ) -> None:
        command = [
            *binary.command,
            f"--model-repository={model_repository()}",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}_",
            "--disable-auto-complete-config",
            f"--log-info={verbose}",
        ]
        for protocol, address in addresses.items():
            command += [f"--{protocol}-address={address.host}", f"--{protocol}-port={address.port}"]
        usage = subprocess.run([*binary.command, "--help"], env=binary.environment, capture_output=True)
        if b"--http-max-input-size" in usage.stdout + usage.stderr:
            command.append(f"--http-max-input-size={settings.max_body_bytes}")
        drain = {DRAIN_VARIABLE: str(scratch.drain_file)}
        super().__init__(command, binary.environment | settings.to_environment() | drain)
        self._http, self._scratch, self._verbose = addresses["http"], scratch, verbose
        self._stubs: dict[psutil.Process, str] = {}
        self._held: deque[str] = deque(maxlen=20)
        self._load_failure: str | None = None

    def start(self) -> None:
        self._scratch.clear()
        self._stubs, self._load_failure = {}, None
        self._held.clear()
        super().start()

    def is_ready(self) -> bool:
        if ask(f"http://{self._http}/v2/health/ready") is None or not self._child:
            return False
        for process in self._child.descendants():
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("triton_python_b") and process.ppid() == self._child.process.pid:
                    self._stubs.setdefault(process, "a model")  # one that has already died has no command line
                    self._stubs[process] = Path([*process.cmdline(), "", ""][1]).parent.parent.name or "a model"
        return self.open_requests() is not None

    def trouble(self) -> str | None:
        if self._load_failure:
            return self._load_failure
        if ending := super().trouble():
            self.stop()  # so that the rest of its log has been read
            return self._load_failure or "\n".join([ending, *self._held])
        # Triton neither restarts a dead stub nor stops reporting ready.
        return next((f"the Python stub of {name} died" for p, name in self._stubs.items() if not is_alive(p)), None)

    def begin_shutdown(self) -> None:
        """On SIGTERM Triton would refuse the later steps of open requests too, so the engine step drains first."""
        self._scratch.drain_file.touch()

    def open_requests(self) -> int | None:
        """The answer queues behind every response so far, so at 0 those have all been through postprocessing."""
        models = ("ensemble", "embeddings")
        text, vectors = (ask(f"http://{self._http}/v2/models/{name}/generate", {"probe": True}) for name in models)
        if not (text and vectors):
            return None
        facts = json.loads(text["text_output"]) | json.loads(vectors["description"])
        return facts["open_requests"] + facts["open_embedding_requests"]

    def _log(self, line: str) -> None:
        if failure := _LOAD_FAILURE.search(line):
            self._load_failure = self._load_failure or f"{failure[1]} did not load: {failure[2]}"
        if self._verbose:
            super()._log(line)
        elif _HARMLESS.match(line):
            return
        elif _TRITON_LINE.match(line) and not self._stubs:
            self._held.append(line)
        else:
            super()._log(line)
