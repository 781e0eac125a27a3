"""The chat templates in the `trl` wheel, and the turns that they write, as transformers renders them."""

import json
import re
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from testbed.environments import ensure, site_packages

TRL = "trl==1.20.0"
BOS, EOS = "<s>", "</s>"

Json = dict[str, Any]

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "A string, even if it looks like a number."},
        "days": {"type": "integer", "description": "How many."},
        "exact": {"type": "boolean", "description": "Whether to round."},
        "near": {"type": "array", "items": {"type": "string"}, "description": "Other ports."},
        "port": {"type": "string", "description": "Where."},
    },
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tides.", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "When is high tide?"}
THINKING = {"enable_thinking": True, "thinking": True}
REASONING = 'I could send <tool_call>{"name": "tide", "arguments": {}}</tool_call> at once.\n\nTromsø comes first.'
ARGUMENTS: list[Json] = [
    {"code": "0150", "days": 2, "exact": True, "port": "Tromsø 🌊"},
    {"code": "12", "near": ["Moss", "a < b"], "port": "Oslo"},
]

# The end ids of these templates' models.
_END = re.compile(
    r"</s>|<\|(?:im_end|eot_id|eom_id|call|return|eot|endoftext|observation)\|>|<\|tool_response>|<turn\|>|</assistant>"
    r"|<\|content_model_end_sampling\|>"
)
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"


@dataclass(frozen=True)
class Turn:
    """What a model would write, and what that holds."""

    text: str
    reasoning: str
    arguments: tuple[str, ...]  # of each call, as JSON


@cache
def templates() -> dict[str, str]:
    folder = site_packages(ensure("trl", TRL, flags=["--no-deps"])) / "trl" / "chat_templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def reference(source: str, messages: list[Json], **options: Any) -> str | None:
    """What transformers renders, or None if the template refuses."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options = {"add_generation_prompt": True, "bos_token": BOS, "eos_token": EOS} | options
    try:
        return render_jinja_template([messages], chat_template=source, **options)[0][0]
    except Exception:  # a template fails in any way that Python can
        return None


@cache
def own_turn(source: str) -> Turn | None:
    """An assistant's turn with reasoning and two calls, or as much of that as the template can write."""
    if (prompt := reference(source, [QUESTION], tools=TOOLS, **THINKING)) is None:
        return None
    turns = []
    for count, content, as_string in product((2, 1, 0), ("", None), (False, True)):
        calls = [
            _call(i, json.dumps(each, ensure_ascii=False) if as_string else each)
            for i, each in enumerate(ARGUMENTS[:count])
        ]
        message = {"role": "assistant", "content": content, "reasoning_content": REASONING, "thinking": REASONING}
        message |= {"tool_calls": calls} if calls else {"content": "At noon."}  # type: ignore[dict-item]
        whole = reference(source, [QUESTION, message], tools=TOOLS, add_generation_prompt=False, **THINKING)
        if whole is not None:
            turns.append(_turn(prompt, whole))
    return max(
        turns, key=lambda turn: (len(turn.arguments), bool(turn.reasoning), "At noon." in turn.text), default=None
    )


def _call(index: int, arguments: Json | str) -> Json:
    return {"id": f"abcdefgh{index}", "type": "function", "function": {"name": "tide", "arguments": arguments}}


def _turn(prompt: str, whole: str) -> Turn:
    start = prompt.rstrip().removesuffix("<think>")
    text = whole[next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)) :]
    if start != prompt.rstrip() and REASONING not in text:  # it opens a block, and never writes one back
        text = f"{REASONING}\n</think>\n\n{whole[len(start) :].removeprefix('</think>')}"
    text = _END.split(text.replace(_DEEPSEEK_END, EOS))[0]
    shown = [json.dumps(arguments) for arguments, sign in zip(ARGUMENTS, ("0150", "Moss"), strict=True) if sign in text]
    return Turn(text, REASONING if REASONING in text else "", tuple(shown))
