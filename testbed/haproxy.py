"""A real HAProxy with the config that Tally ships, on a free port of loopback."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from testbed.serving import DIRECT, free_ports, wait_for

CONFIG = Path(__file__).resolve().parent.parent / "scripts" / "deploy" / "haproxy.cfg"


def find_haproxy() -> str | None:
    return shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")


@contextmanager
def router(replicas: Sequence[str], *options: str) -> Iterator[str]:
    """Gives its URL. `replicas` are the gateways' URLs, and `options` are further lines for their backend."""
    if (program := find_haproxy()) is None:
        raise RuntimeError("HAProxy is not installed: its Debian package is haproxy")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    servers = [f"server replica-{number} {url.removeprefix('http://')}" for number, url in enumerate(replicas)]
    with tempfile.NamedTemporaryFile("w", suffix=".cfg") as backend, tempfile.NamedTemporaryFile("r") as log:
        print("backend replicas from tally", *options, *servers, sep="\n    ", file=backend, flush=True)
        command = [program, "-db", "-f", str(CONFIG), "-f", backend.name]
        environment = os.environ | {"TALLY_ROUTER": address}
        with open(log.name, "w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

        def answers() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"HAProxy did not start. Its log:\n{log.read()}")
            with suppress(OSError), DIRECT.open(f"http://{address}/router/health", timeout=5):
                return True
            return False

        try:
            wait_for(answers)
            yield f"http://{address}"
        finally:
            process.kill()
            process.wait()
