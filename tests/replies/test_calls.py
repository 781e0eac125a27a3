"""Tool calls as tensors."""

import json

import pytest
from openai.types.chat import ChatCompletionMessageFunctionToolCall
from openai.types.chat.chat_completion_chunk import ChoiceDeltaToolCall

from testbed.replies.templates import QUESTION
from tests.harness import Answer
from triton_tally.protocol.errors import InvalidRequest

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"properties": {"n": {"maximum": 10**30}}}}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"n": 1}}</tool_call>'
ASKED = {"messages": [QUESTION], "tools": TOOLS, "separate_tool_calls": True}


def answer(steps, text, **inputs):
    """With `stream`, it has a response for each token."""
    ids = steps.ids(text)
    cuts = range(1, len(ids)) if inputs.get("stream") else ()
    return Answer(steps.responses(steps.prepare(**ASKED | inputs), ids, cuts))


def test_a_whole_answer_has_openais_calls_and_where_each_stood(pipeline):
    whole = answer(pipeline("qwen3"), f"<think>{CALL}</think>Å 🌊{CALL} and{CALL}.")
    calls = json.loads(whole.last("tool_calls_output"))
    assert [call["function"] for call in calls] == [{"name": "tide", "arguments": '{"n": 1}'}] * 2
    assert not any(ChatCompletionMessageFunctionToolCall.model_validate(call).model_extra for call in calls)
    assert (whole.text, whole["tool_call_offsets"], whole.last("reasoning_output")) == ("Å 🌊 and.", [3, 7], CALL)
    assert whole.finish_reason == whole.last("stop_reason") == "tool_calls"


def test_a_stream_has_openais_deltas(pipeline):
    streamed = answer(pipeline("qwen3"), CALL * 2, stream=True)
    deltas = [ChoiceDeltaToolCall(**d) for written in streamed["tool_calls_output"] for d in json.loads(written)]
    assert [(d.index, d.function.name) for d in deltas if d.id] == [(0, "tide"), (1, "tide")]
    assert ["".join(d.function.arguments for d in deltas if d.index == i) for i in (0, 1)] == ['{"n": 1}'] * 2
    assert (len(deltas) > 2, streamed.text, streamed.finish_reason) == (True, "", "tool_calls")


@pytest.mark.parametrize(
    ("inputs", "calls"), [({"separate_tool_calls": False}, []), ({"tool_choice": "none"}, [b"[]"])]
)
def test_otherwise_a_call_stays_text(pipeline, inputs, calls):
    whole = answer(pipeline("qwen3", False), CALL, **inputs)
    assert (whole.text, whole["tool_calls_output"], whole.finish_reason) == (CALL, calls, "stop")


@pytest.mark.parametrize("name", ["separate_reasoning", "exclude_input_in_output"])
def test_text_whose_calls_are_no_calls_cannot_be_in_the_answer(pipeline, name):
    with pytest.raises(InvalidRequest) as refusal:
        pipeline("qwen3").prepare(**ASKED, **{name: False})
    assert refusal.value.field == name
