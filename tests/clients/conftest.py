import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.clients import environments
from tests.clients.worker import Worker
from tests.harness import serve

OFFLINE = {
    "ANONYMIZED_TELEMETRY": "False",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(scope="session")
def stray_hosts(tmp_path_factory):
    return tmp_path_factory.mktemp("guard") / "hosts"


@pytest.fixture(autouse=True)
def only_loopback(stray_hosts):
    stray_hosts.write_text("")
    yield
    assert not stray_hosts.read_text(), "a client tried to reach another host"


@pytest.fixture(scope="session")
def variables(stray_hosts, tmp_path_factory):
    """For a client's process."""
    return (
        os.environ
        | OFFLINE
        | {
            "HF_DATASETS_CACHE": str(tmp_path_factory.mktemp("datasets")),
            "PYTHONPATH": str(Path(__file__).with_name("guard")),
            "STRAY_HOSTS": str(stray_hosts),
        }
    )


@pytest.fixture(scope="session")
def current(variables, smol_reference):
    """The reference has put the model into the hub's cache, where offline clients find it."""
    worker = Worker(environments.current(), variables)
    yield worker
    worker.stop()


@pytest.fixture(scope="session")
def agents(variables):
    worker = Worker(environments.agents(), variables)
    yield worker
    worker.stop()


@pytest.fixture(scope="session")
def legacy(variables):
    worker = Worker(environments.legacy(), variables)
    yield worker
    worker.stop()


@pytest.fixture(scope="session")
def failing():
    """A server that ends every long generation with an error, after its first tokens."""
    with serve("--engine", "replay", "--replay-step-ms", 10, "--deadline-seconds", 0.5) as server:
        yield server


@pytest.fixture(scope="session")
def greedy(smol_reference):
    """What transformers answers to a prompt, with further options of its `generate`."""

    @cache
    def answer(prompt, max_tokens, **options):
        prompt_ids = smol_reference.encode(prompt)
        ids = smol_reference.generate(prompt_ids, max_tokens, **options)
        return SimpleNamespace(
            text=smol_reference.tokenizer.decode(ids, skip_special_tokens=True),
            ids=ids,
            usage=[len(prompt_ids), len(ids)],
            log_probs=smol_reference.log_probs(prompt_ids, ids).tolist(),
        )

    return answer
