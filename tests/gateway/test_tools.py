"""Tool calls through the server: `replay` feeds the readers, and SmolLM2 is held to the schemas."""

import json

import pytest

from tests.gateway.support import Api, says
from tests.harness import serve

CITY = {"type": "string", "enum": ["Oslo", "Lima"]}
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": CITY},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TEMPLATE = """\
<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def ask(api, text, **fields):
    """The content, calls and finish reason, which have to be the same whole and streamed."""
    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 80} | fields
    whole = api.chat(text, **fields)["choices"][0]
    deltas = [chunk["choices"][0] for chunk in api.chat(text, stream=True, **fields)]
    streamed = []
    for part in (call for choice in deltas for call in choice["delta"].get("tool_calls", ())):
        if "id" in part:
            streamed.append({"name": part["function"]["name"], "arguments": ""})
        streamed[part["index"]]["arguments"] += part["function"]["arguments"]
    content, calls = whole["message"]["content"], whole["message"].get("tool_calls", [])
    assert streamed == [call["function"] for call in calls]
    assert "".join(choice["delta"].get("content", "") for choice in deltas) == (content or "")
    assert deltas[-1]["finish_reason"] == whole["finish_reason"]
    assert len({call["id"] for call in calls}) == len(calls)
    return (content, [(call["name"], json.loads(call["arguments"])) for call in streamed], whole["finish_reason"])


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>", "Let me look.", 1),
        (CALL.replace("arguments", "parameters"), None, 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", None, 2),
    ],
    ids=["hermes", "llama", "mistral"],
)
def test_auto_reads_each_family(parrot, text, content, count):
    assert ask(parrot, text) == (content, [("weather", {"city": "Oslo"})] * count, "tool_calls")


def test_plain_text_and_tool_choice_none_give_no_calls(parrot):
    assert ask(parrot, "It is 3 < 4 degrees. ") == ("It is 3 < 4 degrees. ", [], "stop")
    assert ask(parrot, CALL, tool_choice="none") == (CALL, [], "stop")


def test_a_call_that_runs_out_of_tokens_says_length(parrot):
    content, calls, reason = ask(parrot, f"<tool_call>{CALL}", max_tokens=8)
    assert (content[:12], calls, reason) == ("<tool_call>{", [], "length")


def test_a_call_and_its_result_go_back_in_the_next_turn(parrot):
    message = parrot.chat(CALL, tools=TOOLS)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "12 degrees"}
    answer = parrot.chat([*says(CALL), message, result], tools=TOOLS)
    assert answer["choices"][0]["message"]["content"] == "Oslo: 12 degrees"


@pytest.fixture(scope="class")
def tooled_server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TEMPLATE)
    with serve("--engine", "openvino", "--chat-template", str(template)) as server:
        yield server


@pytest.fixture
def tooled(tooled_server, asynchronous):
    return Api(tooled_server.openai, asynchronous=asynchronous)


@pytest.mark.cpu
class TestForced:
    def test_a_named_call_fits_its_schema(self, tooled):
        for tool, allowed in zip(TOOLS, ([{"city": city} for city in CITY["enum"]], [{}]), strict=True):
            name = tool["function"]["name"]
            choice = {"type": "function", "function": {"name": name}}
            content, ((called, arguments),), reason = ask(tooled, "Tell a story.", tool_choice=choice)
            assert (content, called, reason) == (None, name, "tool_calls")
            assert arguments in allowed

    @pytest.mark.parametrize("parallel", [True, False])
    def test_required_makes_a_call(self, tooled, parallel):
        fields = {"tool_choice": "required", "parallel_tool_calls": parallel}
        content, calls, reason = ask(tooled, "What is the weather in Oslo?", **fields)
        assert (content, reason) == (None, "tool_calls")
        assert calls[0] in [("time", {}), *(("weather", {"city": city}) for city in CITY["enum"])]

    def test_auto_with_a_response_format_gives_that_format_or_a_call(self, tooled):
        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        content, calls, _ = ask(tooled, "Name a city.", response_format=form)
        assert len(calls) == 1 if content is None else json.loads(content) in CITY["enum"]
