"""Tool calls through the server: `replay` feeds the readers, and SmolLM2 is held to the schemas."""

import json

import pytest

from tests.gateway.support import WITH_USAGE, says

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


def test_arguments_stream_under_auto_and_a_call_that_was_cut_short_can_be_sent_back(parrot):
    text = f"<tool_call>{CALL.replace('Oslo', 'a long name ' * 20)}"
    chunks = parrot.chat(text, tools=TOOLS, max_tokens=50, stream=True)
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 1
    choice = parrot.chat(text, tools=TOOLS, max_tokens=50)["choices"][0]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["arguments"][:16], choice["finish_reason"]) == ('{"city": "a long', "length")
    answer = parrot.chat([*says(text), choice["message"], *says("Go on.")], tools=TOOLS)
    assert answer["choices"][0]["message"]["content"] == "Go on."


def test_reasoning_is_apart_and_counted_and_a_call_in_it_is_none(parrot, tokenizer):
    thought = f"I could send <tool_call>{CALL}</tool_call> but there is no need."
    text = f"<think>{thought}</think>At noon."
    whole, chunks = parrot.chat(text, tools=TOOLS, n=2), parrot.chat(text, tools=TOOLS, **WITH_USAGE)
    expected = {"content": "At noon.", "reasoning": thought, "reasoning_content": thought}
    for choice in whole["choices"]:
        assert choice["message"] == {"role": "assistant", "refusal": None} | expected
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    assert {name: "".join(delta.get(name, "") for delta in deltas) for name in expected} == expected
    counted = [answer["usage"]["completion_tokens_details"]["reasoning_tokens"] for answer in (whole, chunks[-1])]
    length = len(tokenizer.encode(f"<think>{thought}</think>"))
    assert counted == [2 * length, length]


def test_the_ensemble_returns_reasoning_as_tensors(parrot_server, tokenizer):
    text, length = "<think>Hm.</think>At noon.", len(tokenizer.encode("<think>Hm.</think>"))
    answer = parrot_server.generate(text_input=text, separate_reasoning=True, stream=True)
    assert (b"".join(answer["reasoning_output"]), answer.text) == (b"Hm.", "At noon.")
    assert answer.last("reasoning_token_len") == length
    answer = parrot_server.generate(text_input=text)
    assert (answer.text, answer["reasoning_output"], answer["reasoning_token_len"]) == (text, [], [length])
    assert parrot_server.generate(text_input="At noon.")["reasoning_token_len"] == []
    status, body = parrot_server.post("ensemble_sync/generate", {"text_input": text, "separate_reasoning": True})
    assert (status, json.loads(body)["reasoning_output"]) == (200, "Hm.")


def test_a_call_and_its_result_go_back_in_the_next_turn(parrot):
    message = parrot.chat(CALL, tools=TOOLS)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "12 degrees"}
    answer = parrot.chat([*says(CALL), message, result], tools=TOOLS)
    assert answer["choices"][0]["message"]["content"] == "Oslo: 12 degrees"


@pytest.mark.cpu
class TestForced:
    def test_a_named_call_fits_its_schema(self, model):
        for tool, allowed in zip(TOOLS, ([{"city": city} for city in CITY["enum"]], [{}]), strict=True):
            name = tool["function"]["name"]
            choice = {"type": "function", "function": {"name": name}}
            content, ((called, arguments),), reason = ask(model, "Tell a story.", tool_choice=choice)
            assert (content, called, reason) == (None, name, "tool_calls")
            assert arguments in allowed

    @pytest.mark.parametrize("parallel", [True, False])
    def test_required_makes_a_call(self, model, parallel):
        fields = {"tool_choice": "required", "parallel_tool_calls": parallel}
        content, calls, reason = ask(model, "What is the weather in Oslo?", **fields)
        assert (content, reason) == (None, "tool_calls")
        assert calls[0] in [("time", {}), *(("weather", {"city": city}) for city in CITY["enum"])]

    def test_a_forced_call_invents_no_argument_and_leaks_no_wrapper(self, model):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": CITY}}}}]
        fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        _, ((_, arguments),), _ = ask(model, "The weather in Oslo on Monday, in Celsius, with the wind?", **fields)
        assert arguments.keys() <= {"city"}
        assert ask(model, "The weather?", max_tokens=6, **fields) == ("", [], "length")

    def test_auto_with_a_response_format_gives_that_format_or_a_call(self, model):
        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        content, calls, _ = ask(model, "Name a city.", response_format=form)
        assert len(calls) == 1 if content is None else json.loads(content) in CITY["enum"]


SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs a command."}}


def test_a_custom_tool_gets_free_text_whole_and_streamed(parrot):
    command = 'echo "a"\nls'
    text = f"<tool_call>{json.dumps({'name': 'shell', 'arguments': {'input': command}})}</tool_call>"
    fields = {"model": "ensemble", "messages": says(text), "tools": [SHELL]}
    (call,) = parrot.chat(text, tools=[SHELL])["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "shell", "input": command})
    chunks = parrot.create("chat.completions", stream=True, **fields)
    parts = [part.custom for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert (parts[0]["name"], "".join(part["input"] for part in parts)) == ("shell", command)


@pytest.mark.cpu
def test_a_custom_tools_regex_is_enforced_and_its_call_can_be_sent_back(model):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"ls -[la]|pwd"}}
    fields = {"tools": [{"type": "custom", "custom": SHELL["custom"] | {"format": grammar}}], "temperature": 0}
    choice = {"type": "custom", "custom": {"name": "shell"}}
    message = model.chat("List the files.", tool_choice=choice, **fields)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert call["custom"]["input"] in ("ls -l", "ls -a", "pwd")
    function = {"name": "shell", "arguments": json.dumps({"input": call["custom"]["input"]})}
    as_function = message | {"tool_calls": [{"id": call["id"], "type": "function", "function": function}]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "a.txt"}
    custom, plain = (model.chat([*says("Go"), m, result], max_tokens=1, **fields) for m in (message, as_function))
    assert custom["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_no_alternatives_need_no_logprobs(api):
    assert api.chat("Hi", top_logprobs=0, max_tokens=1)["choices"][0]["logprobs"] is None


def test_triton_clients_get_calls_and_times_as_tensors(parrot_server):
    asked = {"messages": json.dumps(says(f"Wait. <tool_call>{CALL}")), "tools": json.dumps(TOOLS)}
    asked |= {"separate_tool_calls": True, "return_perf_metrics": True}
    for model in ("ensemble", "ensemble_sync"):
        answer = json.loads(parrot_server.post(f"{model}/generate", asked)[1])
        (call,) = json.loads(answer["tool_calls_output"])
        assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
        assert (answer["text_output"], answer["finish_reason"]) == ("Wait.", "tool_calls")
        assert 0 < answer["arrival_time_ns"] < answer["first_token_time_ns"] < answer["last_token_time_ns"]
