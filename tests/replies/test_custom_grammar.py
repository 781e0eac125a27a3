"""A custom tool's Lark grammar, through llguidance and back through the reader. Python judges each input."""

import ast
import json
import random
import re

import pytest

from testbed.replies.templates import QUESTION
from tests.replies.test_guides import Guided, without_reasoning
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.replies.table import FAMILIES
from triton_tally.replies.writing import write_calls

PATCH = r"""
start: begin change+ "*** End" LF?  // as an agent's patches look
begin: "*** Begin " name LF
name: /(.+)/
?change: ("+" | "-") /(.*)/ LF -> line
    | "@@"i LF
%import common.LF
"""
SUMS = r"""
start: sum
sum: term ("+" term)*
term: INT | QUOTED | "(" sum ")"
QUOTED: "\"" ("a".."c" | /[\p{Greek}&&[^β]]/ | "\\n")~1..2 "\""
%import common (INT, WS)
%ignore WS
"""


def is_patch(text):
    return re.fullmatch(r"\*\*\* Begin .+\n(([-+].*|@@)\n)+\*\*\* End\n?", text)


def is_sum(text):
    return ast.parse(re.sub(r"\d+", "1", " ".join(text.split())), mode="eval")


CASES = {
    "patch": (
        PATCH,
        is_patch,
        ['*** Begin é.py\n+\tsay("a\\n") <b>\n-\n@@\n*** End', "*** Begin a\n+x\n*** End\n"],
        ["*** Begin a\n*** End", "*** Begin a\nx\n*** End", "*** Begin a\n+x\n", "*** Begin a\nb\n+x\n*** End"],
    ),
    "sums": (SUMS, is_sum, ["1", '(1 +\n("a\\n" + 22)) + "α"'], ["(1", "1 +", '"d"', '"β"', '"aaa"', '"a b"', "1 2"]),
}


def request(definition, **fields):
    form = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
    return {"messages": [QUESTION], "tools": [{"type": "custom", "custom": {"name": "run", "format": form}}]} | fields


def inputs(guided, ids):
    """Of the reply's calls."""
    rows = guided.steps.responses(guided.job, ids)
    deltas = [delta for row in rows for delta in json.loads(row["tool_calls_output"].item())]
    return ["".join(delta["custom"]["input"] for delta in deltas)] if deltas else []


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.calls and name != "generic"])
@pytest.mark.parametrize("case", CASES)
def test_the_guide_allows_just_the_grammars_texts(pipeline, family, case):
    definition, is_valid, good, bad = CASES[case]
    steps, syntax = without_reasoning(pipeline, family, True), FAMILIES[family].calls[0]
    guided = Guided(steps, request(definition, parallel_tool_calls=False))
    for text in good + bad:
        reply = write_calls(syntax, [("run", {"input": text})])
        assert guided.allows(reply) == (text in good), reply
        assert text in bad or inputs(guided, steps.ids(reply)) == [text]
    forced = Guided(steps, request(definition, tool_choice="required", parallel_tool_calls=False))
    if ids := forced.walk(random.Random(0)):
        assert [bool(is_valid(text)) for text in inputs(forced, ids)] == [True]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ('a: "b"', "must define start .* of run uses, got 'start'"),
        ("start: other", "got 'other'"),
        ('start: "a"\n%declare X', r"only rules.*line 2\), got '%declare X'"),
        ("start: X\n%import secrets.X", "only rules"),
        ("start: /a\\p{Nothing}/", "valid strings and regexes"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_place(pipeline, definition, message):
    with pytest.raises(InvalidRequest, match=message):
        without_reasoning(pipeline, "hermes", True).job(**request(definition))
