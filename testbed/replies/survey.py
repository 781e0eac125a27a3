"""What comes back of each template's own turn, and the table of that in docs/replies.md."""

import json
from collections import defaultdict
from dataclasses import dataclass

from testbed.replies.pipeline import Pipeline, Reply
from testbed.replies.templates import QUESTION, THINKING, TOOLS, Turn, own_turn, reference, templates
from triton_tally.store.directory import EngineDir

REQUEST = {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": THINKING}


@dataclass(frozen=True)
class Finding:
    family: str
    shows_tools: bool
    turn: Turn | None
    reply: Reply

    @property
    def reads_reasoning(self) -> bool:
        return bool(self.turn and self.reply.reasoning == self.turn.reasoning)

    @property
    def reads_calls(self) -> bool:
        calls = [(name, json.loads(arguments)) for name, arguments in self.reply.calls]
        return bool(self.turn and calls == [("tide", json.loads(each)) for each in self.turn.arguments])


def survey(directory: EngineDir) -> dict[str, Finding]:
    findings = {}
    for name, source in templates().items():
        pipeline, turn = Pipeline(directory, source), own_turn(source)
        job = pipeline.job(**REQUEST)
        reply = pipeline.reply(REQUEST, job, pipeline.ids(turn.text if turn else ""))
        shows_tools = "The tides." in (reference(source, [QUESTION], tools=TOOLS) or "")
        findings[name] = Finding(job.options.reply_format, shows_tools, turn, reply)
    return findings


def table(findings: dict[str, Finding]) -> str:
    """The variants for training are left out, unless they differ from the template that they are made from."""
    cells = {name: _cells(finding) for name, finding in findings.items()}
    groups = defaultdict(list)
    for name, row in cells.items():
        if not name.endswith("_training") or cells.get(name.removesuffix("_training")) != row:
            groups[row].append(name)
    rows = [["Format", "Tools shown by", "Calls", "Reasoning", "Templates"], ["---"] * 5]
    rows += [[*row, ", ".join(names)] for row, names in sorted(groups.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cells(finding: Finding) -> tuple[str, ...]:
    turn, calls, reasoning = finding.turn, "none written", "none written"
    if turn and turn.arguments:
        calls = "**not read**" if not finding.reads_calls else "read" if len(turn.arguments) > 1 else "read (one)"
    if turn and turn.reasoning:
        reasoning = "read" if finding.reads_reasoning else "**not read**"
    return f"`{finding.family}`", "template" if finding.shows_tools else "Tally", calls, reasoning
