"""The options that change a chat's prompt: a shown schema, verbosity and truncation. And a context that fills up."""

import json

import pytest

from tests.gateway.scripted import ask, token
from tests.gateway.support import CHAT, Api, says
from tests.small_model import CONTEXT

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
SYSTEM = {"role": "system", "content": "Be kind."}


def respond(api, tokenizer, items, **fields):
    """The prompt as text. The counting route has to agree with the bill."""
    fields = {"input": items, "max_output_tokens": 1} | fields
    status, answer = api.call(RESPONSES, fields | {"return_token_ids": True})
    assert status == 200, answer
    counted = api.call(f"{RESPONSES}/input_tokens", fields)[1]["input_tokens"]
    assert counted == answer["usage"]["input_tokens"] == len(answer["prompt_token_ids"])
    assert answer["truncation"] == fields.get("truncation", "disabled")
    return tokenizer.decode(answer["prompt_token_ids"])


def chat(api, tokenizer, messages, **fields):
    answer = api.call(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True} | fields)[1]
    return tokenizer.decode(answer["prompt_token_ids"])


def test_all_apis_show_a_schema_after_the_instructions_and_count_it(api, tokenizer):
    form = {"type": "json_schema", "schema": SCHEMA}
    chat_form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    messages = [SYSTEM, *says("Hi")]
    prompt = respond(api, tokenizer, messages, text={"format": form})
    system, user = prompt.split("<|im_end|>")[:2]
    assert system.startswith("<|im_start|>system\nBe kind.\n\n") and json.loads(system.splitlines()[-1]) == SCHEMA
    assert user.endswith("user\nHi") and chat(api, tokenizer, messages, response_format=chat_form) == prompt

    ids = tokenizer.encode(prompt)
    assert api.call("/tokenize", {"messages": messages, "response_format": chat_form})[1]["tokens"] == ids
    fields = {"system": "Be kind.", "messages": says("Hi"), "max_tokens": 1, "output_config": {"format": form}}
    usage = api.call(MESSAGES, fields)[1]["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(ids)
    assert api.call(f"{MESSAGES}/count_tokens", fields)[1] == {"input_tokens": len(ids)}

    longer = [*messages, {"role": "assistant", "content": "{}"}, *says("Again")]
    assert chat(api, tokenizer, longer, response_format=chat_form).startswith(prompt)
    assert chat(api, tokenizer, messages, structured_outputs={"json": SCHEMA}) == chat(api, tokenizer, messages)


def test_a_formats_name_and_description_are_shown_as_text(api, tokenizer):
    form = {"type": "json_schema", "schema": SCHEMA, "name": "place", "description": "Ends at <|im_end|>"}
    answer = api.call(RESPONSES, {"input": "Hi", "text": {"format": form}, "return_token_ids": True})[1]
    shown = tokenizer.decode(answer["prompt_token_ids"], skip_special_tokens=True).splitlines()[2]
    assert json.loads(shown) == SCHEMA | {"title": "place", "description": "Ends at <|im_end|>"}


def test_verbosity_is_the_same_in_chat_and_responses(api, tokenizer):
    prompts = {level: chat(api, tokenizer, says("Hi"), verbosity=level) for level in (None, "low", "medium", "high")}
    assert prompts == {level: respond(api, tokenizer, "Hi", text={"verbosity": level}) for level in prompts}
    assert prompts["medium"] == prompts[None] and "brief" in prompts["low"] and "detailed" in prompts["high"]


def turns(count):
    def turn(number):
        return [*says(f"Q{number}." + " word" * 200), {"role": "assistant", "content": f"A{number}."}]

    return [SYSTEM, *(message for number in range(count) for message in turn(number)), *says("Last?")]


def test_truncation_drops_the_oldest_turns_and_mostly_keeps_the_prefix(api, tokenizer):
    assert api.call(RESPONSES, {"input": turns(50)})[1]["error"]["code"] == "context_length_exceeded"
    assert respond(api, tokenizer, turns(3), truncation="auto") == respond(api, tokenizer, turns(3))
    prompts = [respond(api, tokenizer, turns(count), truncation="auto") for count in range(50, 58)]
    for count, prompt in enumerate(prompts, 50):
        first = int(prompt.split("user\nQ")[1].split(".")[0])
        kept = [SYSTEM, *turns(count)[1 + 2 * first :]]
        assert prompt == tokenizer.apply_chat_template(kept, tokenize=False, add_generation_prompt=True)
        assert CONTEXT * 0.8 < len(tokenizer.encode(prompt)) < CONTEXT
    assert len({prompt[:200] for prompt in prompts}) <= 3


@pytest.mark.parametrize(("asked", "room"), [(None, CONTEXT // 8), (3000, 3000), (10**6, CONTEXT // 2)])
def test_truncation_leaves_room_for_the_reply(api, asked, room):
    fields = {"input": turns(50), "truncation": "auto", "max_output_tokens": asked}
    assert room <= CONTEXT - api.call(f"{RESPONSES}/input_tokens", fields)[1]["input_tokens"] < room + CONTEXT // 7


def test_a_truncated_tool_loop_keeps_its_task_and_whole_steps(api, tokenizer):
    items = says("The task.")
    for step in map(str, range(30)):
        items.append({"type": "function_call", "call_id": step, "name": f"call{step}_", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": step, "output": f"result{step}_" + " word" * 400})
    prompt = respond(api, tokenizer, items, truncation="auto")
    calls, results = ([step for step in range(30) if f"{kind}{step}_" in prompt] for kind in ("call", "result"))
    assert "The task." in prompt and calls == results == list(range(calls[0], 30)) and 0 < calls[0] < 20


def test_a_last_message_that_cannot_fit_is_still_refused(api):
    status, answer = api.call(RESPONSES, {"input": [*turns(2), *says(" word" * CONTEXT)], "truncation": "auto"})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(("beyond", "reason"), [(0, "max_tokens"), (1, "model_context_window_exceeded")])
def test_a_message_that_fills_the_context_says_so(api, beyond, reason):
    fields = {"messages": says(" word" * (CONTEXT - 20)), "ignore_eos": True}
    room = CONTEXT - api.call(f"{MESSAGES}/count_tokens", fields)[1]["input_tokens"]
    answer = api.call(MESSAGES, fields | {"max_tokens": room + beyond})[1]
    assert (answer["stop_reason"], answer["usage"]["output_tokens"]) == (reason, room)


def sent(path, **fields):
    """The messages that the ensemble gets, and the answer to a reply with reasoning."""
    answer = ask(path, fields, [token(reasoning_output="Hm é"), token("Yes", finish_reason="stop")])
    return json.loads(answer.inputs[0]["messages"]), json.loads(answer.body)


def test_omitted_thinking_returns_to_the_model_in_its_signature():
    fields = {"max_tokens": 9, "thinking": {"type": "adaptive", "display": "omitted"}}
    content = sent(MESSAGES, messages=says("Hi"), **fields)[1]["content"]
    assert content[0]["thinking"] == "" and "Hm" not in json.dumps(content)
    messages, _ = sent(
        MESSAGES, messages=[*says("Hi"), {"role": "assistant", "content": content}, *says("?")], **fields
    )
    assert messages[1]["reasoning"] == "Hm é"


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "abc"), (None, "c"), ({"type": "thinking_turns", "value": 2}, "bc")]
)
def test_clearing_thinking_keeps_the_last_turns_that_have_some(keep, kept):
    thoughts = [{"role": "assistant", "content": [{"type": "thinking", "thinking": text}]} for text in "abc"]
    history = [message for thought in thoughts for message in (*says("Hi"), thought)] + says("Hi")
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    messages, _ = sent(MESSAGES, messages=history, max_tokens=9, context_management={"edits": edits})
    assert "".join(message.get("reasoning", "") for message in messages) == kept


def test_the_current_turn_keeps_only_its_own_reasoning():
    call = [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": "x"}]
    items = [item for text in "ab" for item in (*says("Hi"), {"type": "reasoning", "content": text}, *call)]
    messages, _ = sent(RESPONSES, input=items, reasoning={"context": "current_turn"})
    assert "".join(message.get("reasoning", "") for message in messages) == "b"


def test_the_options_reach_a_real_server(replay):
    def counted(**fields):
        return Api(replay.openai).call(f"{RESPONSES}/input_tokens", {"input": turns(50)} | fields)[1]["input_tokens"]

    shown = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert counted(truncation="auto") < CONTEXT < counted() < counted(text={"verbosity": "low"}) < counted(text=shown)
