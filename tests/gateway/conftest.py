import pytest

from tests.gateway.support import Api, gateway_in_process
from tests.harness import serve, serve_in_process

# `replay` stops at the first end token, so it answers with the last message and never shows the tools.
PARROT_TEMPLATE = """\
{% if messages[-1].role == "tool" %}{{ messages[-2].tool_calls[0].function.arguments.city }}: {% endif %}\
{{ messages[-1].content }}{{ ps }}{{ eos_token }}{{ tools | tojson }}"""


@pytest.fixture(scope="session")
def tokenizer(small_tokenizer):
    """In this folder, that of the model behind `api` and the parrots."""
    return small_tokenizer


@pytest.fixture(scope="module")
def api(in_process):
    return Api(in_process.openai)


@pytest.fixture(scope="module")
def narrow(in_process):
    """A gateway with low limits."""
    with gateway_in_process(
        in_process.grpc, max_body_bytes=5000, max_choices=2, max_prompts=4, max_json_depth=8
    ) as api:
        yield api


@pytest.fixture(scope="session")
def parrot_template(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "parrot.jinja"
    template.write_text(PARROT_TEMPLATE)
    return str(template)


@pytest.fixture(scope="module")
def parrot_in_process(small_engine, parrot_template):
    """Slow enough for streams to come in pieces and be interrupted."""
    with serve_in_process(small_engine, chat_template=parrot_template, replay_step_ms=2) as server:
        yield server


@pytest.fixture(scope="package")
def parrot_server(small_engine, parrot_template):
    """The same on the real server, with room for 8 requests."""
    flags = ["--chat-template", parrot_template, "--replay-step-ms=4", "--max-batch-size=6", "--max-queue-size=2"]
    with serve("--engine-dir", small_engine, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def model(smol):
    """SmolLM2, whose template ignores tools."""
    return Api(smol.openai)


@pytest.fixture
def parrot(parrot_in_process, asynchronous):
    return Api(parrot_in_process.openai, asynchronous=asynchronous)


def pytest_generate_tests(metafunc):
    """Each shape of answer is read by both of the `openai` package's clients, which send the same requests."""
    if "asynchronous" in metafunc.fixturenames:
        both = metafunc.module.__name__.endswith(("answers", "tools"))
        metafunc.parametrize("asynchronous", [False, True][: 1 + both], ids=["sync", "async"][: 1 + both])
