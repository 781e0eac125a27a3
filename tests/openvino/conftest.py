from collections.abc import Callable, Iterator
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
