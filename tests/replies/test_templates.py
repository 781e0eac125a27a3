"""Every template in the trl wheel: the prompt is transformers', and the model's own turn is read back."""

import json

import pytest

from testbed.replies.survey import REQUEST, survey, table
from testbed.replies.templates import QUESTION, TOOLS, own_turn, reference, templates
from tests.harness import ROOT

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [{"role": "user", "content": "Hi 你好"}, {"role": "assistant", "content": "Hello."}, QUESTION]
CALL = {"id": "abcdefgh1", "type": "function", "function": {"name": "tide", "arguments": {"port": "Bergen"}}}
RESULT = {"role": "tool", "tool_call_id": "abcdefgh1", "name": "tide", "content": "At noon"}
AGENT = [SYSTEM, QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT]


def test_a_chat_renders_as_transformers_renders_it(pipeline, names):
    for name in names:
        source, compared = templates()[name], 0
        for messages, tools in [(CHAT, None), ([SYSTEM, *CHAT], None), ([QUESTION], TOOLS), (AGENT, TOOLS)]:
            texts = [m["content"] for m in messages] + ["The tides."] * bool(tools) + ["Bergen"] * (messages is AGENT)
            in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
            rendered = [reference(source, messages, tools=tools)]
            if QUESTION["content"] not in (rendered[0] or "") and not tools:
                rendered.append(reference(source, in_parts))
            # Where transformers fails or loses something, test_histories.py says what has to hold instead.
            if expected := next((r for r in rendered if r and all(text in r for text in texts)), None):
                assert pipeline(name).prompt(messages=messages, tools=tools or []) == expected, name
                compared += 1
        assert compared, name


def test_a_last_message_is_continued_as_transformers_continues_it(pipeline, names):
    for name in names:
        for begun in ("It is at", "It is at "):
            messages = [QUESTION, {"role": "assistant", "content": begun}]
            expected = reference(templates()[name], messages, add_generation_prompt=False, continue_final_message=True)
            prompt = pipeline(name).prompt(messages=messages, continue_final_message=True)
            assert prompt.rstrip().endswith("It is at"), name
            assert expected in (None, prompt), name


@pytest.mark.parametrize("special", [True, False], ids=["special tokens", "text"])
def test_a_templates_own_turn_comes_back_at_every_grouping_of_tokens(pipeline, names, special):
    seen = set()
    for name in names:
        turn = own_turn(templates()[name])
        if not (turn and (turn.arguments or turn.reasoning)):
            continue
        steps = pipeline(name, special)
        job, ids = steps.job(**REQUEST), steps.ids(turn.text)
        whole = steps.reply(REQUEST, job, ids)
        assert whole.reasoning == turn.reasoning, name
        assert [(n, json.loads(a)) for n, a in whole.calls] == [("tide", json.loads(a)) for a in turn.arguments], name
        assert (whole.content, whole.finish_reason) == (("", "tool_calls") if turn.arguments else ("At noon.", "stop"))
        assert bool(whole.reasoning_tokens) == bool(turn.reasoning)
        if (key := (job.options.reply_format, job.reasoning, turn.text)) not in seen:
            seen.add(key)
            evenly = [range(size, len(ids), size) for size in range(1, 9)]
            once = [] if special else [[cut] for cut in range(1, len(ids))]  # text has every cut that tokens have
            for cuts in [*evenly, *once]:
                assert steps.reply(REQUEST, job, ids, cuts) == whole, (name, cuts)
    assert seen


@pytest.mark.slow
def test_the_table_in_the_docs_is_from_this_run(directories):
    page = (ROOT / "docs" / "replies.md").read_text()
    assert f"\n\n{table(survey(directories[True]))}\n" in page, "run python -m scripts.write_template_table"
