"""The readers of tool calls, on their own."""

import json
import os
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_tally.gateway.tools.calls import Reader
from triton_tally.gateway.tools.forced import ForcedReader
from triton_tally.gateway.tools.formats import MARKERS
from triton_tally.gateway.tools.free import FreeReader

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 150))
fuzz = settings(max_examples=EXAMPLES)

OSLO = '{"city": "Oslo"}'
F = '{"name": "f", "arguments": {"city": "Oslo"}}'
G = '{"name": "g", "parameters": {}}'


def free(parallel: bool = True) -> FreeReader:
    return FreeReader({"f", "g"}, parallel)


def read(reader: Reader, *pieces: str) -> tuple[str, list[tuple[str, str]]]:
    """Joins the deltas as a client does."""
    content, calls = "", []
    for number, piece in enumerate(pieces, start=1):
        text, deltas = reader.read(piece, last=number == len(pieces))
        content += text
        for delta in deltas:
            if delta.name is not None:
                calls.append((delta.name, ""))
            assert delta.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments)
    return content, calls


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>", "", [("f", OSLO)]),
        (f"One moment.\n\n<tool_call>{F}", "One moment.", [("f", OSLO)]),
        (f"<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>\n", "", [("f", OSLO), ("g", "{}")]),
        (f"Before <tool_call>{G}</tool_call> after", "Before after", [("g", "{}")]),
        (f"<tool_call>{{oops}}</tool_call><tool_call>{G}", "<tool_call>{oops}</tool_call>", [("g", "{}")]),
        ('<tool_call>{"arguments": {"a": "</tool_call>}"}, "name": "f"}', "", [("f", '{"a": "</tool_call>}"}')]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1.0}"}', "", [("f", '{"a": 1.0}')]),
        ('<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (f"\n{G}", "", [("g", "{}")]),
        ('{\n "type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        (f"<|python_tag|>{F}; {G}", "", [("f", OSLO), ("g", "{}")]),
        (f"<function=f>{OSLO}</function>", "", [("f", OSLO)]),
        (f"[TOOL_CALLS] [{F}, {G}]", "", [("f", OSLO), ("g", "{}")]),
        (f"[TOOL_CALLS]f[ARGS]{OSLO}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}", "", [("f", OSLO), ("g", "{}")]),
    ],
)
def test_each_format_is_read_whole_and_by_the_character(text, content, calls):
    assert read(free(), text) == read(free(), *text, "") == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "  Plain text, with 1 < 2 and a[0].\n",
        "It ends in <tool_ca",
        '<tool_call>{"name": "f", "arguments": {"city": "Os',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"\\ud800\\"}"}</tool_call>',
        '{"name": "f"}',
        f"You could write {G} here.",
        "<function=f>" + '{"a":' * 5000 + "1" + "}" * 5000,
    ],
    ids=lambda text: text[:60],
)
def test_what_is_not_a_call_stays_content_to_the_letter(text):
    reader = free()
    assert read(reader, text) == read(free(), *text, "") == (text, [])
    assert not reader.called


def test_content_streams_until_it_may_be_a_marker():
    reader = free()
    assert reader.read("It is ", last=False)[0] == "It is"
    assert reader.read("<to", last=False)[0] == ""
    assert reader.read("p>", last=False)[0] == " <top>"
    assert free().read('{"age": 3', last=False)[0] == '{"age": 3'


def test_without_parallel_calls_only_the_first_is_returned():
    assert read(free(parallel=False), f"[TOOL_CALLS][{F}, {G}]") == ("", [("f", OSLO)])


def test_forced_arguments_stream_and_may_be_cut_short():
    reader = ForcedReader()
    _, (opening,) = reader.read('[{"name": "f", "arguments": {"ci', last=False)
    _, (more,) = reader.read('ty": "Os', last=True)
    assert (opening.name, opening.arguments, more.name, more.arguments) == ("f", '{"ci', None, 'ty": "Os')
    assert not reader.called
    assert read(ForcedReader(), '{"name": "f", "argu') == ('{"name": "f", "argu', [])


PARTS = [*MARKERS, F, G, "</tool_call>", "</function>", "[ARGS]", '{"name"', '"arguments"', "\\ud800", "f>"]
soup = st.lists(st.sampled_from(PARTS) | st.sampled_from('{}[]"\\:,; \n\x1c\xa0<fé1'), max_size=25).map("".join)
values = st.recursive(
    st.none() | st.integers() | st.text() | soup,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
written = st.builds(
    json.dumps, st.dictionaries(st.text(max_size=4), values, max_size=3), indent=st.sampled_from([None, 1])
)
some_calls = st.lists(st.tuples(st.sampled_from("fg"), written), min_size=1, max_size=3)


def divide(text: str, data: st.DataObject) -> list[str]:
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@fuzz
@given(soup, st.sampled_from([free, ForcedReader]), st.data())
def test_any_text_reads_the_same_however_it_is_divided(text, make, data):
    content, calls = read(make(), text)
    assert read(make(), *divide(text, data)) == read(make(), *text, "") == (content, calls)
    assert calls or content == text
    if make is free:
        assert all(name in "fg" and isinstance(json.loads(arguments), dict) for name, arguments in calls)


@fuzz
@given(some_calls, st.data())
def test_any_arguments_come_back_as_written_in_every_format(calls, data):
    objects = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls]
    for reader, text in [
        (free(), "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)),
        (free(), "; ".join(objects)),
        (free(), f"[TOOL_CALLS] [{', '.join(objects)}]"),
        (free(), "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls)),
        (ForcedReader(), f"[{', '.join(objects)}]"),
    ]:
        assert read(reader, *divide(text, data)) == ("", calls)
        assert reader.called
