import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import triton_tally.engines.openvino  # noqa: F401 - turns telemetry off before a test imports OpenVINO
from tests.openvino import tiny
from triton_tally.store.directory import EngineDir


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory: pytest.TempPathFactory) -> tuple[Any, EngineDir]:
    """A model, and the engine directory built from it."""
    checkpoint = tmp_path_factory.mktemp("openvino") / "llama"
    return tiny.save_checkpoint(checkpoint, "llama"), tiny.build(checkpoint)


@pytest.fixture
def model(tiny_llama: tuple[Any, EngineDir]) -> Any:
    return tiny_llama[0]


@pytest.fixture
def start(tiny_llama: tuple[Any, EngineDir]) -> Iterator[Callable[..., tiny.Driver]]:
    """Starts an engine with the given settings, by default on the tiny Llama."""
    drivers: list[tiny.Driver] = []

    def start(directory: EngineDir = tiny_llama[1], **settings: Any) -> tiny.Driver:
        drivers.append(tiny.Driver(directory, **settings))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.engine.close()


@pytest.fixture
def own_kernels() -> None:
    """For a test of Tally's kernels. CI has a compiler, so there it is skipped only for the CPU's sake."""
    from triton_tally.engines.openvino.kernels.compiler import NoKernels, compiled_library

    try:
        compiled_library()
    except NoKernels as reason:
        if os.environ.get("CI") and "AVX2" not in str(reason):
            raise
        pytest.skip(str(reason))


@pytest.fixture
def builtin_kernels(tiny_llama: object, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """As on a machine with no compiler."""
    monkeypatch.setenv("TALLY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.fixture(params=["own_kernels", "builtin_kernels"])
def kernels(request: pytest.FixtureRequest) -> str:
    request.getfixturevalue(request.param)
    return request.param
