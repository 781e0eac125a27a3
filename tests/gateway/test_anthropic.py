"""`/v1/messages`. The parrot answers with the last message, so a test writes the model's reply itself."""

import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, MessageTokensCount

from tests.gateway.scripted import CACHED_TOKENS, PROMPT_TOKENS, ask, token
from tests.gateway.support import Api, says
from tests.gateway.test_responses import CITY, call
from tests.gateway.typed_events import (
    COUNT_TOKENS,
    MESSAGES,
    anthropic_client,
    ask_both_ways,
    message_of,
    named_events,
    typed,
    without_ids,
)
from triton_tally.gateway.anthropic.models import model_page
from triton_tally.protocol.errors import DeadlineExceeded, Overloaded, Unavailable

WEATHER = {"name": "weather", "input_schema": CITY}
USE = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
HI = {"messages": says("Hi"), "max_tokens": 200}


def create(api, text, **fields):
    return ask_both_ways(api, MESSAGES, HI | {"messages": says(text)} | fields)


def text_block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize("eager", [False, True])
def test_thinking_text_and_tool_use_are_blocks_in_their_order(parrot, eager):
    reply = f"<think>Look it up.</think>One 🦊 moment.\n{call('weather')}"
    message = create(parrot, reply, tools=[WEATHER | {"eager_input_streaming": eager}], thinking={"type": "adaptive"})
    thinking = {"type": "thinking", "thinking": "Look it up.", "signature": "unsigned"}
    assert without_ids(message["content"]) == [thinking, text_block("One 🦊 moment."), USE]
    assert message["stop_reason"] == "tool_use"
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] > 0


@pytest.mark.parametrize(
    ("fields", "text", "stop"),
    [
        ({"stop_sequences": ["five"]}, "one two three", ("end_turn", None)),
        ({"stop_sequences": ["three", " tw"]}, "one", ("stop_sequence", " tw")),
        ({"max_tokens": 2}, "one two", ("max_tokens", None)),
        ({"max_tokens": 0}, "", ("max_tokens", None)),
    ],
)
def test_the_stop_reason_and_the_string_that_matched(parrot, fields, text, stop):
    message = create(parrot, "one two three", **fields)
    assert (message["content"], (message["stop_reason"], message["stop_sequence"])) == ([text_block(text)], stop)


@pytest.mark.parametrize("arguments", ["{'city': 'Oslo'}", '{"city": "Oslo" "days": 2}', '{"days": NaN}'])
def test_malformed_arguments_are_still_an_object(parrot, arguments):
    (block,) = create(parrot, call("weather", arguments), tools=[WEATHER])["content"]
    assert block["input"] == {"invalid_arguments": arguments}


@pytest.mark.parametrize("eager", [False, True])
def test_a_call_that_is_cut_short_has_its_whole_members(parrot, tokenizer, eager):
    reply = call("weather", '{"days": 2, "city": "a b c d e f g h i j k l"}')
    limit = len(tokenizer.encode(reply)) - 12
    message = create(parrot, reply, tools=[WEATHER | {"eager_input_streaming": eager}], max_tokens=limit)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {"days": 2})


def test_the_packages_own_loop_sends_a_call_and_its_result_back(parrot):
    client, fields = anthropic_client(parrot), {"model": "ensemble", "max_tokens": 99, "tools": [WEATHER]}
    history = says(f"<think>Hm.</think>{call('weather')}")
    with client.messages.stream(messages=history, **fields) as stream:
        first = stream.get_final_message()
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "no such city", "is_error": True}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(messages=history, **fields)
    assert second.content[0].text == "Oslo: Error: no such city"
    assert second._request_id.startswith("req_")


def like_claude_code(billing, **fields):
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "max_tokens": 32000,
        "system": [
            text_block(f"x-anthropic-billing-header: cc_version=2.1; cch={billing};"),
            text_block("You are a coding agent.") | cached,
            text_block("Keep your answers short, and read a file before you change it. " * 6) | cached,
        ],
        "messages": [
            {"role": "user", "content": [text_block("Today is Friday."), text_block("Hello") | cached]},
            {"role": "system", "content": [text_block("No skills are installed.")]},
        ],
        "tools": [WEATHER | {"name": f"Tool{number}", "description": "Does a thing."} for number in range(12)],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": '{"session_id": "1"}'},
    } | fields


def test_a_request_like_claude_codes_first_is_answered(api):
    fields = like_claude_code("1a2b")
    fields["tools"].append({"type": "web_search_20250305", "name": "web_search", "max_uses": 8})
    status, message = api.call(f"{MESSAGES}?beta=true", fields)
    assert (status, message["content"][1]["name"]) == (200, "tool_name")  # the example at the end of the next
    shown = message["content"][0]["text"]  # `replay` answers with the system message
    assert shown.startswith("system\nYou are a coding agent.\nKeep") and "Tool11" in shown and "web_search" not in shown


@pytest.mark.cpu
def test_the_billing_header_does_not_spoil_the_cache_and_cached_tokens_count_once(smol):
    api = Api(smol.openai)
    requests = [like_claude_code(billing, max_tokens=1, tools=[]) for billing in ("1a2b", "3c4d")]
    usages = [api.call(MESSAGES, fields)[1]["usage"] for fields in requests]
    counted = typed(MessageTokensCount, api.call(COUNT_TOKENS, requests[0] | {"max_tokens": None})[1]).input_tokens
    assert [usage["input_tokens"] + usage["cache_read_input_tokens"] for usage in usages] == [counted] * 2
    assert usages[1]["input_tokens"] <= 32 < usages[1]["cache_read_input_tokens"]


@pytest.mark.cpu
def test_a_prefill_a_format_and_a_forced_tool(smol):
    client = anthropic_client(Api(smol.openai))
    fields = {"model": "ensemble", "max_tokens": 30, "extra_body": {"temperature": 0}}
    question = says("What is the capital of Norway?")
    prefill = {"role": "assistant", "content": "The capital of Norway is"}
    assert client.messages.create(messages=[*question, prefill], **fields).content[0].text.startswith(" Oslo")
    schema = CITY | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    config = {"format": {"type": "json_schema", "schema": schema}}
    formatted = client.messages.create(messages=question, output_config=config, **fields)
    assert json.loads(formatted.content[0].text) == USE["input"]
    forcing = {"tools": [WEATHER | {"input_schema": schema}], "tool_choice": {"type": "tool", "name": "weather"}}
    assert without_ids(client.messages.create(messages=question, **forcing, **fields).to_dict()["content"]) == [USE]


@pytest.mark.parametrize(("thinking", "switch"), [("disabled", False), ("enabled", True)])
def test_thinking_sets_the_templates_switch(thinking, switch):
    fields = HI | {"thinking": {"type": thinking, "budget_tokens": 1024}, "output_config": {"effort": "low"}}
    (inputs,) = ask(MESSAGES, fields, [token(finish_reason="stop")]).inputs
    variables = json.loads(inputs["chat_template_kwargs"])
    assert (variables["enable_thinking"], variables["reasoning_effort"]) == (switch, "low")


def test_a_failure_in_mid_stream_is_an_error_event_with_usage():
    script = [token("one"), token(" two"), DeadlineExceeded.after(1)]
    events = named_events(ask(MESSAGES, HI | {"stream": True}, script).body)
    assert message_of(events)["content"] == [text_block("one two")]
    error, usage = events[-1]["error"], events[-1]["usage"]
    assert (error["type"], usage["input_tokens"], usage["output_tokens"]) == (
        "timeout_error",
        PROMPT_TOKENS - CACHED_TOKENS,
        2,
    )


@pytest.mark.parametrize(
    ("failure", "status", "kind"),
    [(Overloaded("full"), 529, "overloaded_error"), (Unavailable("away"), 503, "api_error")],
)
def test_a_full_or_absent_server_has_anthropics_status(failure, status, kind):
    answer = ask(MESSAGES, HI | {"stream": True}, [failure])
    error = typed(ErrorResponse, json.loads(answer.body))
    assert (answer.status, error.error.type, answer.headers["retry-after"]) == (status, kind, "1")
    assert error.request_id == answer.headers["request-id"] == answer.headers["x-request-id"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages must have at least 1"),
        (
            {"messages": says([{"type": "image", "source": {"type": "url"}}])},
            r"messages\[0].content\[0].source must",
        ),
        ({"messages": says("word " * 9000)}, r"prompt is too long: \d+ tokens > 8192 maximum"),
        ({"stop_sequences": ["x"] * 257}, "stop_sequences .*max_stop_words"),
        ({"stop_sequence": ["x"]}, "did you mean stop_sequences"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "send all the messages"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice must name one of tools"),
    ],
)
def test_a_refusal_names_its_field(api, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        anthropic_client(api).messages.create(model="ensemble", stream=True, extra_body=fields, **HI)
    error = typed(ErrorResponse, caught.value.body).error
    assert error.type == "invalid_request_error" and re.search(words, error.message)


def test_an_unknown_model_or_path_is_anthropics_404(api):
    for path, fields in [(MESSAGES, HI | {"model": "claude"}), (f"{MESSAGES}/batches", HI)]:
        status, body = api.call(path, fields)
        assert (status, typed(ErrorResponse, body).error.type) == (404, "not_found_error")


def test_the_model_list_has_anthropics_members_and_pages(api):
    (card,) = api.call("/v1/models")[1]["data"]
    info = anthropic.types.ModelInfo.model_validate(api.call("/v1/models/ensemble")[1])
    assert info == anthropic.types.ModelInfo.model_validate(card) and info.max_input_tokens == card["max_model_len"]
    assert info.created_at.timestamp() == card["created"]
    assert api.call("/v1/models?limit=0")[0] == api.call("/v1/models?after_id=nobody")[0] == 400

    def page(**query):
        found = model_page([{"id": name, "created": 0} for name in "abcd"], query)
        return "".join(card["id"] for card in found["data"]), found["has_more"], found["last_id"]

    assert [page(limit="3"), page(limit="3", after_id="c")] == [("abc", True, "c"), ("d", False, "d")]
    assert [page(limit="2", before_id="d"), page(after_id="d")] == [("bc", True, "c"), ("", False, None)]
