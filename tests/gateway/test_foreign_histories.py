"""Histories that hold more than messages and calls, such as those that began on another server."""

import json

import msgspec
import pytest

from triton_tally.gateway.anthropic import messages as anthropic
from triton_tally.gateway.anthropic.schema import CountTokensRequest
from triton_tally.gateway.responses import items as responses
from triton_tally.gateway.responses.schema import ResponsesRequest
from triton_tally.gateway.responses.tools import OfferedTools
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.settings import Settings

HIDDEN = "HIDDEN"  # stands for ids and for what is encrypted or no text


def text(words):
    return {"type": "text", "text": words}


def blocks(*content, role="user"):
    request = msgspec.convert({"model": "m", "messages": [{"role": role, "content": content}]}, CountTokensRequest)
    return json.dumps(anthropic.messages_of(request))


def request_with(items, **fields):
    return msgspec.convert(
        {"model": "m", "input": [{"role": "user", "content": "Go"}, *items]} | fields, ResponsesRequest
    )


def result(kind, content):
    return {"type": f"{kind}_tool_result", "tool_use_id": HIDDEN, "content": content}


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": HIDDEN}}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "WORD1"}]},
        {"type": "search_result", "source": "WORD1", "title": "WORD2", "content": [text("WORD3"), text("WORD4")]},
        {"type": "document", "title": "WORD1", "source": {"type": "content", "content": [text("WORD2")]}},
        {"type": "document", "context": "WORD1", "source": {"type": "content", "content": "WORD2"}},
        {"type": "server_tool_use", "id": HIDDEN, "name": "WORD1", "input": {"query": "WORD2"}},
        result(
            "web_search", [{"type": "web_search_result", "title": "WORD1", "url": "WORD2", "encrypted_content": HIDDEN}]
        ),
        result("web_fetch", {"type": "web_fetch_result", "url": "WORD1", "content": PDF}),
        result("code_execution", {"type": "code_execution_result", "stdout": "WORD1", "stderr": "", "content": []}),
        result("mcp", [text("WORD1")]),
        {"type": "container_upload", "file_id": HIDDEN},
    ],
    ids=lambda block: block["type"],
)
def test_a_block_is_shown_as_its_text(block):
    shown = blocks(block, role="assistant" if "_tool_" in block["type"] else "user")
    assert (shown.count("WORD"), HIDDEN in shown) == (json.dumps(block).count("WORD"), False)


def test_a_document_with_more_than_text_is_refused_by_its_place():
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content\[1\].type"):
        blocks(text("a"), {"type": "document", "source": {"type": "content", "content": [PDF]}})


@pytest.mark.parametrize(
    "item",
    [
        {"type": "web_search_call", "action": {"type": "search", "query": "WORD1"}},
        {"type": "web_search_call", "status": "completed"},
        {"type": "file_search_call", "queries": ["WORD1"], "results": [{"file_id": HIDDEN, "text": "WORD2"}]},
        {"type": "code_interpreter_call", "code": "WORD1", "outputs": [{"type": "logs", "logs": "WORD2"}]},
        {"type": "image_generation_call", "result": HIDDEN, "revised_prompt": "WORD1"},
        {"type": "mcp_call", "name": "WORD1", "arguments": '{"a": "WORD2"}', "output": "WORD3"},
        {"type": "mcp_list_tools", "tools": [{"name": HIDDEN, "input_schema": {}}]},
        {"type": "shell_call_output", "call_id": HIDDEN, "output": [{"stdout": "WORD1", "stderr": "WORD2"}]},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": HIDDEN}},
    ],
    ids=lambda item: item["type"],
)
def test_a_hosted_tools_item_is_shown_as_its_text_or_skipped(item):
    messages, words = (
        responses.messages_of(None, request_with([item | {"id": HIDDEN}]).input),
        json.dumps(item).count("WORD"),
    )
    shown = json.dumps(messages)
    assert (shown.count("WORD"), HIDDEN in shown, len(messages)) == (words, False, 1 + bool(words))


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
def test_a_tool_that_a_later_item_declares_again_is_the_later_one(kind):
    def tools(description, *names):
        functions = [{"type": "function", "name": name, "description": description} for name in names]
        return [*functions, {"type": "namespace", "name": "n", "tools": functions}]

    items = [{"type": kind, "tools": tools("second", "b", "c")}, {"type": kind, "tools": tools("third", "c")}]
    offered = OfferedTools(request_with(items, tools=tools("first", "a", "b")), Settings())
    assert [tuple(tool["function"].values()) for tool in offered.chat_tools] == [
        (prefix + name, description)
        for name, description in zip("abc", ("first", "second", "third"), strict=True)
        for prefix in ("", "n__")
    ]
