import pytest

from tests.gateway.support import Api, gateway
from tests.harness import serve

# `replay` stops at the first end token, so it answers with the last message and never shows the tools.
PARROT_TEMPLATE = """\
{% if messages[-1].role == "tool" %}{{ messages[-2].tool_calls[0].function.arguments.city }}: {% endif %}\
{{ messages[-1].content }}{{ ps }}{{ eos_token }}{{ tools | tojson }}"""


@pytest.fixture(scope="session")
def api(replay):
    return Api(replay.openai)


@pytest.fixture(scope="package")
def narrow(replay):
    """A gateway with low limits."""
    limits = ["--max-body-bytes", "5000", "--max-choices", "2", "--max-prompts", "4", "--max-json-depth", "8"]
    with gateway(replay.grpc, *limits) as started:
        yield started


@pytest.fixture(scope="package")
def parrot_server(tmp_path_factory):
    """Slow enough for streams to come in pieces and be interrupted, with room for 8 requests."""
    template = tmp_path_factory.mktemp("template") / "parrot.jinja"
    template.write_text(PARROT_TEMPLATE)
    room = ["--max-batch-size", "6", "--max-queue-size", "2"]
    with serve("--engine", "replay", "--chat-template", str(template), "--replay-step-ms", "4", *room) as server:
        yield server


@pytest.fixture(scope="session")
def model(smol):
    """SmolLM2, whose template ignores tools."""
    return Api(smol.openai)


@pytest.fixture
def parrot(parrot_server, asynchronous):
    return Api(parrot_server.openai, asynchronous=asynchronous)


def pytest_generate_tests(metafunc):
    """Each shape of answer is read by both of the `openai` package's clients, which send the same requests."""
    if "asynchronous" in metafunc.fixturenames:
        both = metafunc.module.__name__.endswith(("answers", "tools"))
        metafunc.parametrize("asynchronous", [False, True][: 1 + both], ids=["sync", "async"][: 1 + both])
