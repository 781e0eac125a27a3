import signal

import pytest

from triton_tally.cli import main


@pytest.fixture
def build_command(tmp_path, monkeypatch):
    """`tally build-engine` in this process, with a home of its own. It gives the exit status."""
    monkeypatch.setenv("TALLY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *flags: main(["build-engine", *map(str, flags)])
