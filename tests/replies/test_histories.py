"""Any history that a client sends back renders, and nothing in it vanishes."""

import json
import logging

import pytest

from testbed.replies.templates import TOOLS, templates
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.runtime.errors import TallyError


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(content, *arguments, **more):
    functions = [{"name": "tide", "arguments": each} for each in arguments]
    listed = [{"id": f"call_Qw3rTy7uIo9pAs1{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return say("assistant", content, tool_calls=listed, **more)


def result(index, content):
    return say("tool", content, tool_call_id=f"call_Qw3rTy7uIo9pAs1{index}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASK, AGAIN, DONE = say("user", "WORD1"), say("user", "WORD2"), say("assistant", "WORD3")
PORT, OTHER = '{"port": "WORD4"}', '{"port": "WORD5"}'
HISTORIES = {
    "null content": [ASK, calls(None, PORT), result(0, "WORD6")],
    "content and two calls": [ASK, calls("WORD8", PORT, OTHER), result(1, "WORD7"), result(0, "WORD6"), DONE, AGAIN],
    "reasoning too": [ASK, calls("WORD8", PORT, reasoning_content="Hm."), result(0, "WORD6")],
    "two rounds": [
        say("system", "WORD0"),
        ASK,
        calls("", PORT),
        result(0, "WORD6"),
        calls("", OTHER),
        result(0, "WORD7"),
    ],
    "cut short": [ASK, calls(None, '{"WORD4":'), result(0, "WORD6"), DONE, AGAIN],
    "a list": [ASK, calls(None, '["WORD4"]'), result(0, "WORD6")],
    "no result": [ASK, calls(None, PORT), AGAIN],
    "a result alone": [ASK, result(0, "WORD6")],
    "developer": [say("developer", "WORD0"), ASK],
    "developer after system": [say("system", "WORD0"), say("developer", "WORD9"), ASK],
    "a later system": [say("system", "WORD0"), ASK, DONE, say("system", "WORD9"), AGAIN],
    "notes anywhere": [DONE, say("system", "WORD0"), calls("", PORT), say("system", "WORD9"), result(0, "WORD6")],
    "a last note": [ASK, DONE, say("system", "WORD9")],
    "only system": [say("system", "WORD0")],
    "two users": [ASK, AGAIN],
    "the assistant first": [say("system", "WORD0"), DONE, ASK],
    "parts": [say("system", parts("WORD0")), say("user", parts("WORD1", "WORD2"))],
    "refusals": [ASK, say("assistant", [{"type": "refusal", "refusal": "WORD3"}]), AGAIN],
}
BARE_TOOLS = [{"type": "function", "function": {"name": "WORDX"}}]


@pytest.mark.parametrize("tools", [[], TOOLS + BARE_TOOLS], ids=["no tools", "tools"])
def test_every_history_renders_with_nothing_lost(pipeline, names, tools):
    faults = []
    for name in names:
        for case, messages in HISTORIES.items():
            sent = json.dumps([messages, tools])
            try:
                prompt = pipeline(name).prompt(messages=messages, tools=tools)
            except InvalidRequest as error:
                prompt = str(error)
            if lost := [word for word in map("WORD{}".format, "0123456789X") if word in sent and word not in prompt]:
                faults.append((name, case, lost, prompt[-200:]))
    assert not faults


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_note_after_every_turn_changes_nothing_that_came_before(pipeline, names, role):
    loop = [ASK, calls("", PORT, reasoning_content="WORD8"), result(0, "WORD6")]
    loop += [calls("", OTHER, reasoning_content="WORD9"), result(0, "WORD7")]
    noted = [each for i, m in enumerate(loop) for each in ([m] if i % 2 else [m, say(role, f"NOTE{i}")])]
    for name in names:
        plain, *prompts = (
            pipeline(name).prompt(messages=messages, tools=TOOLS, enable_thinking=True)
            for messages in (loop, noted[:2], noted[:5], noted)
        )
        starts = [prompt[: prompt.index(f"NOTE{2 * i}")] for i, prompt in enumerate(prompts)]
        if ("WORD8" in plain) == ("WORD9" in plain):  # or else the template keeps only the latest reasoning
            assert all(map(str.startswith, starts[1:], starts)), name
        assert starts[-1].index("WORD7") > starts[-1].index("NOTE2") > starts[-1].index("WORD6"), name
        assert all(word in prompts[-1] for word in ("WORD8", "WORD9") if word in plain), name


def test_text_parts_do_not_run_together(pipeline):
    for name in ("smollm2", "idefics3"):
        prompt = pipeline(name).prompt(messages=[say("user", parts("Translate this", "good morning", " now"))])
        assert "Translate this\ngood morning now" in prompt


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("name", ["gptoss", "qwen3", "gemma4_v10"])
def test_the_reasoning_before_a_call_reaches_the_template(pipeline, name, key):
    messages = [ASK, calls(None, PORT, **{key: "WORD9"}), result(0, "WORD6")]
    assert "WORD9" in pipeline(name).prompt(messages=messages, tools=TOOLS)


def test_only_what_a_template_cannot_show_is_rewritten(pipeline):
    prompt = pipeline("llama3_1").prompt(messages=HISTORIES["content and two calls"], tools=TOOLS)
    assert prompt.count("<|start_header_id|>ipython") == 2
    assert prompt.index("WORD4") < prompt.index("WORD6") < prompt.index("WORD5") < prompt.index("WORD7")
    assert "system\nWORD0\n\nWORD9" in pipeline("qwen3_6").prompt(messages=HISTORIES["developer after system"])
    assert "<|im_start|>system\nWORD0" in pipeline("smollm2").prompt(messages=HISTORIES["developer"])


def test_tools_and_calls_that_a_template_ignores_are_written_out(pipeline):
    prompt = pipeline("smollm2").prompt(messages=[say("system", "WORD0"), *HISTORIES["null content"]], tools=TOOLS)
    system, rest = prompt.split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\nWORD0\n\nYou can call these tools, each described in JSON:\n")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert rest == (
        "<|im_start|>user\nWORD1<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "tide", "arguments": {"port": "WORD4"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nWORD6\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    lfm2 = pipeline("lfm2").prompt(messages=HISTORIES["null content"], tools=TOOLS)
    assert '<|tool_call_start|>[tide(port="WORD4")]<|tool_call_end|>' in lfm2


LOOP = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_a_template_that_loops_over_tools_unguarded(pipeline, tools):
    steps = pipeline("{% for tool in tools %}{{ tool.function.name }};{% endfor %}" + LOOP)
    assert steps.prompt(messages=[ASK], tools=tools) == "tide;" * len(tools) + "user: WORD1\n"


def test_a_template_that_wants_short_ids(pipeline):
    source = (
        "{% for m in messages %}{% for id in m.tool_calls | default([]) | map(attribute='id') | list "
        "+ ([m.tool_call_id] if m.role == 'tool' else []) %}"
        "{{ raise_exception('nine') if id | length != 9 else id }} {% endfor %}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.values() | first }} {% endfor %}{{ m.content }}|"
        "{% endfor %}"
    )
    prompt = pipeline(source).prompt(messages=HISTORIES["content and two calls"])
    assert prompt == "WORD1|call00000 call00001 WORD4 WORD5 WORD8|call00001 WORD7|call00000 WORD6|WORD3|WORD2|"


def test_kimis_ids_hold_the_name(pipeline):
    source = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{% for call in m.tool_calls %}"
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    assert pipeline(source).prompt(messages=HISTORIES["null content"]).count("functions.tide:0") == 2


def test_words_in_a_templates_source_decide_nothing(pipeline):
    source = "{# developer tool tool_calls #}{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    prompt = pipeline(source + "{{ m.content }} {% endfor %}").prompt(
        messages=[say("developer", "WORD0"), *HISTORIES["null content"]]
    )
    assert all(word in prompt for word in ("WORD0", "WORD4", "WORD6"))


def test_what_no_rewrite_can_show_is_refused_by_its_place(pipeline):
    steps = pipeline("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(InvalidRequest, match=r"messages\[1\].content would be dropped.*--chat-template"):
        steps.prompt(messages=[ASK, DONE, AGAIN])


def test_a_template_that_picks_messages_on_purpose_is_obeyed_with_a_warning(pipeline, caplog):
    with caplog.at_level(logging.WARNING):
        assert pipeline("Last: {{ messages[-1].content }}").prompt(messages=[ASK, DONE, AGAIN]) == "Last: WORD2"
    assert "leaves out some of a chat's messages" in caplog.text


def test_a_template_file_is_sandboxed_and_may_have_a_bom_and_crlf(pipeline):
    source = (
        "{% if escape %}\n{{ ''.__class__.__mro__[1].__subclasses__() }}\n{% endif %}\nA\n{{ messages[0].content }}\n"
    )
    steps = pipeline("\ufeff" + source.replace("\n", "\r\n"))
    assert steps.prompt(messages=[say("user", "the fox 你好")]) == "A\nthe fox 你好"
    with pytest.raises(InvalidRequest, match="unsafe"):
        steps.prompt(messages=[ASK], chat_template_kwargs={"escape": True})


def test_the_generation_prompt_can_be_left_out(pipeline):
    steps = pipeline("smollm2")
    assert steps.prompt(messages=[ASK], add_generation_prompt=False).endswith("WORD1<|im_end|>\n")
    with pytest.raises(InvalidRequest, match="add_generation_prompt must be false with continue_final_message"):
        steps.prompt(messages=[ASK, DONE], add_generation_prompt=True, continue_final_message=True)
    with pytest.raises(InvalidRequest, match="continue_final_message needs a last message without tool_calls"):
        steps.prompt(messages=[ASK, calls("", PORT)], continue_final_message=True)
    with pytest.raises(InvalidRequest, match="continue_final_message goes with messages"):
        steps.prepare(text_input="a", continue_final_message=True)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("gptoss", {"reasoning_effort": "low"}, "Reasoning: low"),
        (
            "gptoss",
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}},
            "Reasoning: high",
        ),
        ("qwen3", {"enable_thinking": False}, "<think>\n\n</think>"),
        ("qwen3", {"reasoning_effort": "none"}, "<think>\n\n</think>"),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, "<｜Assistant｜><think>"),
        ("deepseekv4_1_flash", {"reasoning_effort": "none"}, "<｜Assistant｜></think>"),
    ],
)
def test_the_switches_for_reasoning_reach_the_template(pipeline, name, fields, expected):
    assert expected in pipeline(name).prompt(messages=[ASK], **fields)
    assert expected not in pipeline(name).prompt(messages=[ASK])


def test_an_effort_that_the_template_lacks_is_refused_in_its_words(pipeline):
    with pytest.raises(InvalidRequest, match='reasoning_effort must be either "none" or "high"'):
        pipeline("mistral_medium_3_5").prompt(messages=[ASK], reasoning_effort="low")


def test_an_unknown_reply_format_names_the_known_ones(pipeline):
    with pytest.raises(TallyError, match=r"reply_format must be one of auto, qwen3-coder, .*plain, got 'qwen'"):
        pipeline(templates()["qwen3"], reply_format="qwen")
