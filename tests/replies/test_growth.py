"""Ten times the input costs about ten times the work, and what cannot be made to is refused before the work."""

from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context

import pytest

from testbed.costly_requests import CHAT, COMPLETIONS, COSTLY, MESSAGES, RESPONSES
from testbed.growth.changes import Case, cases
from testbed.growth.requests import REQUESTS
from testbed.growth.work import MODELS, Stages, encoded, excess, work_of
from triton_tally.preprocess.history import with_call_ids
from triton_tally.protocol.errors import InvalidRequest, PromptTooLong
from triton_tally.store.directory import EngineDir

USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def stages(directories):
    return {name: Stages(directories[True], name) for name in MODELS}


def refusal(stages, path, **fields):
    return str(stages.run(path, encoded({"model": "ensemble"} | fields)))


def strict_tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


def test_the_requests_that_are_grown_are_valid(stages):
    for case in (Case(name, ()) for name in REQUESTS):
        assert [each.run(case.path, encoded(case.body(1))) for each in stages.values()] == [None] * len(MODELS), case


@pytest.fixture(scope="module")
def apart(directories):
    """Runs a function in a process of its own, since tracemalloc also counts the threads of other tests' servers."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, directories[True].path, *arguments).result()


def excess_of_grown_parts(directory):
    stages = {name: Stages(EngineDir.open(directory), name) for name in MODELS}
    return {
        f"{case} ({name})": excess(stages[name], case.path, case.body, 2 if case.is_compound else 10)
        for case, name in zip(cases(seed=0, pairs=150)[:28], cycle(stages))
    }


def excess_of_costly(directory, name, size):
    return excess(Stages(EngineDir.open(directory), "kimi-k2"), COSTLY[name].path, COSTLY[name].body, size)


def test_a_part_that_is_repeated_nested_or_lengthened_costs_in_proportion(apart):
    """`python -m scripts.growth` runs all of the cases."""
    assert {case: counts for case, counts in apart(excess_of_grown_parts).items() if counts} == {}


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("namespace with a long name", 20),
        ("long property name over a union", 200),
        ("chain of anchors", 20),
        ("calls with unmatched results", 40),
        ("reasoning items", 200),  # Python's free lists make the first few dozen look cheaper
    ],
)
def test_a_known_costly_request_costs_in_proportion(apart, name, size):
    assert apart(excess_of_costly, name, size) == []


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [
        ("namespace with a long name", 4000, "at most 256 characters in a namespace's name (max_word_chars)"),
        ("many messages", 120_000, "messages must have at most 4096 entries (max_messages), got 120000"),
        ("many items", 120_000, "input must have at most 16384 entries (4 x max_messages), got 120000"),
    ],
)
def test_too_many_parts_are_refused_before_each_is_handled(stages, name, size, words):
    body, errors = encoded(COSTLY[name].body(size)), []
    work = work_of(lambda: errors.append(stages["hermes"].run(COSTLY[name].path, body)))
    assert words in str(errors[0])
    assert work.lines < 1000
    assert work.allocated < 30 * len(body)


def test_a_history_may_have_as_many_calls_as_messages(stages):
    fields = COSTLY["calls with unmatched results"].body(4097)
    assert "at most 4096 tool calls (max_messages), got 4097" in refusal(stages["hermes"], CHAT, **fields)


def test_a_history_with_the_most_messages_and_calls_passes(stages):
    items = [USER]
    for number in range(2047):
        items += [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
            {"type": "function_call", "call_id": str(number), "name": "f", "arguments": '{"a": ["b"]}'},
            {"type": "function_call_output", "call_id": str(number), "output": "a"},
        ]
    assert refusal(stages["qwen3-coder"], RESPONSES, input=[*items, USER]) == "None"


def test_countless_small_objects_are_refused(stages, pipeline):
    many, rule = [{"a": "b"}] * 170_000, "at most 500000 JSON strings, objects and lists"
    message = refusal(stages["hermes"], MESSAGES, max_tokens=1, messages=[USER], system=many)
    assert message.startswith(f"system and the other fields must have {rule}")
    with pytest.raises(InvalidRequest, match=f"chat_template_kwargs and the other fields must have {rule}"):
        pipeline("{{ 1 }}").prepare(messages=[USER | {"a": many[::2]}], chat_template_kwargs={"a": many[::2]})


def test_the_fields_that_each_prompt_repeats_count_against_the_size_of_a_request(stages):
    message = refusal(stages["hermes"], COMPLETIONS, prompt=["a"] * 256, allowed_token_ids=[5] * 20_000)
    assert "repeated for each entry (max_body_bytes)" in message


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{% for m in messages %}{{ m.content }}{{ value }}{% endfor %}", "a" * 100_000),
        ("{{ value | tojson(indent=1000) }}", [[0] * 10_000]),
    ],
    ids=["repeated", "indented"],
)
def test_a_template_is_stopped_once_its_text_is_too_long(pipeline, template, value):
    with pytest.raises(PromptTooLong, match=r"4000000 characters \(max_prompt_chars\), got at least 5\d{6}:"):
        pipeline(template).prepare(messages=[USER] * 200, chat_template_kwargs={"value": value})


@pytest.mark.parametrize("model", ["qwen3-coder", "gemma4"])
def test_references_cannot_have_a_large_schema_read_without_end(stages, model):
    properties = {f"p{number}": {"$ref": "#/$defs/a"} for number in range(300)}
    if model == "gemma4":  # which reads equal schemas once
        properties = {name: schema | {"maxLength": number} for number, (name, schema) in enumerate(properties.items())}
    tool = strict_tool({"properties": properties, "$defs": {"a": {"type": "string", "title": "a" * 100_000}}})
    assert "with references written out" in refusal(stages[model], CHAT, messages=[USER], tools=[tool])


def test_a_result_answers_the_first_open_call_with_its_id_or_else_the_first_open_call():
    ids = ["a", ["b"], "a", None]
    calls = [{"id": each, "function": {"name": str(number)}} for number, each in enumerate(ids)]
    results = [{"role": "tool", "tool_call_id": each} for each in (["b"], "x", "a", "a", "a")]
    answered = with_call_ids([{"role": "assistant", "tool_calls": calls}, *results])[1:]
    assert [result.get("name") for result in answered] == ["1", "0", "2", "3", None]
