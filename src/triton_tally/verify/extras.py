"""The tensors for tool calls, times and cost."""

import json
from collections.abc import Iterator
from fractions import Fraction

from triton_tally.verify.transcript import Transcript

_TIMES = ("arrival_time_ns", "first_scheduled_time_ns", "first_token_time_ns", "last_token_time_ns")
_PARAMETERS = {"type": "object", "properties": {"port": {"enum": ["Oslo"]}}, "required": ["port"]}
FORCED_CALL = {
    "messages": json.dumps([{"role": "user", "content": "When is high tide in Oslo?"}]),
    "tools": json.dumps([{"type": "function", "function": {"name": "tide", "parameters": _PARAMETERS}}]),
    "tool_choice": json.dumps({"type": "function", "function": {"name": "tide"}}),
    "chat_template_kwargs": json.dumps({"enable_thinking": False, "thinking": False}),
    "separate_tool_calls": True,
    "max_tokens": 48,
}
"""Its guide allows one call alone, so the answer is known whatever the model."""


def call_faults(t: Transcript) -> Iterator[str]:
    parts = [call["function"] for written in t.joined("tool_calls_output") for call in json.loads(written)]
    names = [part["name"] for part in parts if "name" in part]
    arguments = "".join("".join(part["arguments"] for part in parts).split())
    got = names, arguments, t.text, t.last("finish_reason")
    if got != (expected := (["tide"], '{"port":"Oslo"}', "", b"tool_calls")):
        yield f"the calls, arguments, text and finish reason are {got} instead of {expected}"


def time_faults(t: Transcript) -> Iterator[str]:
    times = [time for name in _TIMES for time in t.joined(name)]
    if len(times) != (4 if t.ids else 2) or times != sorted(times):
        yield f"for {len(t.ids)} tokens, the times from arrival to last token are {times}"


def cost_faults(t: Transcript, prices: str) -> Iterator[str]:
    price = {name: Fraction(value) for name, value in (entry.split("=") for entry in prices.split(","))}
    prompt, cached, output = (t.last(f"{name}_token_len") for name in ("input", "cached", "output"))
    owed = ((prompt - cached) * price["input"] + cached * price["cached_input"] + output * price["output"]) / 10**6
    if [Fraction(cost.decode()) for cost in t.joined("cost")] != [owed]:
        yield f"cost is {t.joined('cost')}, and the counts at {prices} give {float(owed)}"
