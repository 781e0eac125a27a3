"""Reasoning is separated and counted in the ensemble, and a call inside it is no call."""

import os
import re
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.replies.templates import QUESTION, TOOLS
from tests.harness import Answer
from triton_tally.generate.output_state import OutputState
from triton_tally.protocol.engine import Scores, Update
from triton_tally.replies.reasoning import ReasoningSplitter
from triton_tally.replies.table import FAMILIES
from triton_tally.text.offsets import text_offsets

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)))
CALL = '<tool_call>{"name": "tide", "arguments": {}}</tool_call>'
BLOCK = "<think>\nFirst ø.\n\nThen STOP.\n</think>"


@pytest.fixture(params=[True, False], ids=["special tokens", "text"])
def special(request):
    return request.param


def run(steps, text, **inputs):
    """The tensors, which have to be the same whole and token by token."""
    inputs = {"messages": [QUESTION], "separate_reasoning": True, "stream": True} | inputs
    job, ids = steps.prepare(**inputs), steps.ids(text)
    whole, streamed = (Answer(steps.responses(job, ids, cuts)) for cuts in ((), range(1, len(ids))))
    summaries = [
        (b"".join(a["reasoning_output"]).decode(), a.text, a["reasoning_token_len"][-1:], a.last("output_token_len"))
        for a in (whole, streamed)
    ]
    assert summaries[0] == summaries[1]
    assert streamed["reasoning_token_len"] == sorted(streamed["reasoning_token_len"])
    return summaries[0]


def through(steps, text, part):
    """How many of the text's tokens it takes to hold `part`."""
    ids = steps.ids(text)
    return next(n for n in range(len(ids) + 1) if part in steps.tokenizer.decode(ids[:n], skip_special_tokens=False))


def test_a_block_is_separated_and_counted_with_its_markers(pipeline, special):
    steps, text = pipeline("qwen3", special), f"{BLOCK}\n\nAt noon."
    counts = [through(steps, text, "</think>")], len(steps.ids(text))
    assert run(steps, text) == ("First ø.\n\nThen STOP.", "At noon.", *counts)


def test_by_default_the_text_stays_whole_and_is_counted_all_the_same(pipeline, special):
    steps, text = pipeline("qwen3", special), f"{BLOCK}\n\nAt noon."
    expected = steps.tokenizer.decode(steps.ids(text), skip_special_tokens=True)
    assert run(steps, text, separate_reasoning=None)[:3] == ("", expected, [through(steps, text, "</think>")])


def test_a_block_that_the_prompt_opened(pipeline, special):
    steps, text = pipeline("qwen3_6", special), "Hm.\n</think>\n\nNoon."
    assert run(steps, text)[:3] == ("Hm.", "Noon.", [through(steps, text, "</think>")])
    assert run(steps, text, messages=None, text_input="Well? <think>\n")[:2] == ("Hm.", "Noon.")
    assert run(steps, "Noon.", chat_template_kwargs={"enable_thinking": False})[:3] == ("", "Noon.", [])


def test_a_users_text_opens_nothing(pipeline, special):
    messages = [{"role": "user", "content": "What is <think>"}]
    for more in ({}, {"add_generation_prompt": False}):
        assert run(pipeline("qwen3", special), "A tag.", messages=messages, **more)[:3] == ("", "A tag.", [])


@pytest.mark.parametrize(("begun", "expected"), [("<think>So", ("far", "Noon.")), ("It is", ("", "far</think>Noon."))])
def test_a_continued_message_goes_on_where_it_is(pipeline, begun, expected):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    steps = pipeline("smollm2", False)
    assert run(steps, "far</think>Noon.", messages=messages, continue_final_message=True)[:2] == expected


def test_a_block_that_the_limit_cuts_is_all_reasoning(pipeline, special):
    steps = pipeline("qwen3", special)
    limit = through(steps, BLOCK, "Then")
    reasoning, text, count, total = run(steps, BLOCK, max_tokens=limit)
    assert (reasoning[:14], text, count, total) == ("First ø.\n\nThen", "", [limit], limit)


def test_stop_strings_apply_to_the_answer_alone_once_it_is_separate(pipeline, special):
    steps, text = pipeline("qwen3", special), f"{BLOCK}\n\nAt noon. STOP here"
    separate = run(steps, text, stop=["STOP", "\n\n"])
    assert (separate[:2], separate[3]) == (("First ø.\n\nThen STOP.", "At noon. "), through(steps, text, "noon. STOP"))
    count = through(steps, text, "STOP")
    assert run(steps, text, stop=["STOP"], separate_reasoning=False)[2:] == ([count], count)


def test_a_stop_string_at_the_very_start_ends_the_reply_at_its_own_token(pipeline):
    assert run(pipeline("smollm2"), "\nNoon", stop=["\n"]) == ("", "", [], 1)


def test_gpt_oss_loses_its_headers_wherever_it_is_cut(pipeline):
    steps = pipeline("gptoss")
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Noon."
    assert run(steps, text)[:3] == ("Hm.", "Noon.", [through(steps, text, "<|end|>")])
    for limit in range(1, len(steps.ids(text))):
        reasoning, answer, _, _ = run(steps, text, max_tokens=limit)
        assert "Hm.".startswith(reasoning) and "Noon.".startswith(answer)


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_a_call_inside_reasoning_is_never_a_call(pipeline, name, special):
    steps, fields = pipeline(name, special), {"messages": [QUESTION], "tools": TOOLS}
    job, thought = steps.job(**fields), f"I could send {CALL} but there is no need."
    for text, reasoning, content in [
        (f"<think>{thought}</think>At noon.", thought, "At noon."),
        (f"<think>{thought}", thought, ""),
        (f"Well. <think>{thought}</think> At noon.", "", f"Well. <think>{thought}</think> At noon."),
    ]:
        reply = steps.reply(fields, job, steps.ids(text))
        assert (reply.reasoning, reply.content, reply.calls, reply.finish_reason) == (reasoning, content, [], "stop")


def only(name):
    tool = {"type": "function", "function": {"name": name}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}}
    return {"tools": [*TOOLS, tool], "tool_choice": choice}


@pytest.mark.parametrize(
    ("text", "more", "reasoning", "calls"),
    [
        (f"Hm, {CALL} or so.\n\n{CALL}\n{CALL}\n", {}, f"Hm, {CALL} or so.", 2),
        (f"Hm.{CALL}{CALL}", {"parallel_tool_calls": False}, "Hm.", 1),
        (f"Hm.{CALL}</think>", {}, f"Hm.{CALL}", 0),
        (f"{CALL}</think><think>", {}, CALL, 0),
        (f"Hm.{CALL[:-14]}", {}, f"Hm.{CALL[:-14]}", 0),
        (f"Hm.{CALL}\n\n\n\n\n\n\n\n", {"max_tokens": -2}, f"Hm.{CALL}", 0),
        (f"Hm.{CALL}", only("other"), f"Hm.{CALL}", 0),
        ('{"name": "tide", "parameters": {}}', {}, '{"name": "tide", "parameters": {}}', 0),
    ],
)
def test_calls_count_if_they_end_reasoning_that_was_never_closed(pipeline, special, text, more, reasoning, calls):
    steps = pipeline("qwen3_thinking_2507", special)
    ids, fields = steps.ids(text), {"messages": [QUESTION], "tools": TOOLS} | more
    if "max_tokens" in more:
        fields["max_tokens"] += len(ids)
    whole = steps.reply(fields, job := steps.job(**fields), ids)
    assert (whole.reasoning, whole.content, whole.calls) == (reasoning, "", [["tide", "{}"]] * calls)
    assert (whole.finish_reason == "tool_calls") == bool(calls)
    for size in range(1, 6):
        assert steps.reply(fields, job, ids, range(size, len(ids), size)) == whole


def test_the_plain_format_reads_neither(pipeline):
    steps, fields = pipeline("qwen3", False, reply_format="plain"), {"messages": [QUESTION], "tools": TOOLS}
    reply = steps.reply(fields, steps.job(**fields), steps.ids(BLOCK + CALL))
    assert (reply.content, reply.calls, reply.reasoning_tokens) == (BLOCK + CALL, [], 0)


def test_offsets_and_bytes_are_of_the_whole_reply(pipeline, special):
    steps, text = pipeline("qwen3", special), f"{BLOCK}\n\nÅ 🌊"
    job = steps.prepare(messages=[QUESTION], separate_reasoning=True, stream=True, return_log_probs=True)
    output, ids, offsets = OutputState(job, steps.vocabulary), steps.ids(text), []
    pieces = steps.vocabulary.pieces(ids, markers=steps.families.shown_markers(job.options))
    for token, piece in zip(ids, pieces, strict=True):
        output.accept(Update(0, [token], Scores([-1.0])))
        tokens = output.take_chunk().tokens
        offsets += text_offsets(piece, [len(piece)], tokens.offset, tokens.carry)
    assert b"".join(pieces).decode() == text
    assert offsets == text_offsets(text.encode(), list(map(len, pieces)))


def split(family, pieces, opened):
    splitter = ReasoningSplitter(FAMILIES[family].reasoning, opened=opened)
    parts = [*map(splitter.feed, pieces), splitter.end()]
    return b"".join(part[0] for part in parts), b"".join(part[1] for part in parts), splitter.count


@fuzz
@given(
    st.lists(
        st.sampled_from([b"<think>", b"</think>", b"<", b"/", b"think", b">", b" ", b"\n", b"a", b"\xc3", b""]),
        max_size=14,
    ),
    st.booleans(),
)
def test_any_tokens_split_as_the_whole_text_does_the_slow_way(pieces, opened):
    text, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    thoughts, counted, position = [], set(), 0
    while opening := re.compile(b"" if opened and not thoughts else rb"\s*(<think>)").match(text, position):
        block = re.compile(rb"(?s)(.*?)(</think>|\Z)").match(text, opening.end())
        thoughts.append(block[1].strip())
        first = sum(end <= opening.start(1) for end in ends) if opening.lastindex else 0
        counted |= set(range(first, sum(end < block.end() for end in ends) + 1 if block[2] else len(pieces)))
        position = block.end()
    answer = text[position:].lstrip() if thoughts else text
    assert split("hermes", pieces, opened) == (b"\n".join(filter(None, thoughts)), answer, len(counted))


@fuzz
@given(st.sampled_from(["gpt-oss", "gemma4", "mistral"]), st.booleans(), st.data())
def test_every_familys_reasoning_splits_the_same_however_it_is_divided(family, opened, data):
    syntax = FAMILIES[family].reasoning
    words = [syntax.opening, syntax.closing, *syntax.framing, "<|channel|>", "<|", " ", "a"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=10))).encode()
    assert split(family, [text], opened)[:2] == split(family, [bytes([byte]) for byte in text], opened)[:2]
