"""The families, by the names that `--reply-format` takes, and which one a template belongs to."""

import re
from dataclasses import replace
from functools import cache

from triton_tally.protocol.messages import OutputOptions
from triton_tally.replies.syntax import CALL_ID, NAME, CallSyntax, Family, Literals, Reasoning, Tags
from triton_tally.runtime.errors import TallyError
from triton_tally.text.vocabulary import ALL_MARKERS

_THINK = Reasoning("<think>", "</think>")
_PYTHON = Literals("=", ", ")

_HERMES = CallSyntax('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>", separator="\n")
_LLAMA_3 = CallSyntax('{"name": "NAME", "parameters": ', "}", separator="; ", unmarked=True)
_LLAMA_3_TAGGED = replace(_LLAMA_3, opening="<|python_tag|>", unmarked=False)
_LLAMA_3_FUNCTION = CallSyntax("<function=NAME>", "</function>")
_MISTRAL = CallSyntax("[TOOL_CALLS]NAME[ARGS]")
_MISTRAL_WITH_ID = CallSyntax("[TOOL_CALLS]NAME[CALL_ID]CALLID[ARGS]")
_MISTRAL_LIST = CallSyntax('{"name": "NAME", "arguments": ', "}", opening="[TOOL_CALLS][", separator=", ", closing="]")
_COMMON = (
    *(_HERMES, _LLAMA_3, _LLAMA_3_TAGGED, _LLAMA_3_FUNCTION),
    *(_MISTRAL, _MISTRAL_WITH_ID, _MISTRAL_LIST, CallSyntax("[TOOL_CALLS]NAME")),
)
"""Fine-tuned models borrow these from each other, whatever their template shows."""

_QWEN_CODER = CallSyntax(
    "<tool_call>\n<function=NAME>\n",
    "</function>\n</tool_call>",
    Tags("<parameter=KEY>", "</parameter>\n", padding="\n"),
    separator="\n",
)
_GLM = CallSyntax(
    "<tool_call>NAME\n", "</tool_call>", Tags("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n"), separator="\n"
)
_DEEPSEEK_V3 = CallSyntax(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    "\n```<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3_1 = replace(
    _DEEPSEEK_V3, head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", tail="<｜tool▁call▁end｜>", separator=""
)
_KIMI = CallSyntax(
    "<|tool_call_begin|>functions.NAME:CALLID<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
)
# The template puts the recipient before the channel, and the model puts it after. Both end at an end id.
_HARMONY = (
    CallSyntax(" to=functions.NAME<|channel|>commentary json<|message|>", parallel=False),
    CallSyntax("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", parallel=False),
)
_HARMONY_VARIANTS = (
    CallSyntax(" to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>"),
    CallSyntax(" to=functions.NAME<|channel|>commentary<|message|>"),
    *(
        CallSyntax(f"<|channel|>{channel} to=functions.NAME {kind}<|message|>")
        for channel in ("commentary", "analysis")
        for kind in ("<|constrain|>json", "json", "code", "")
    ),
)
_ANALYSIS = Reasoning(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    next_message="<|start|>assistant",
    answer_headers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
)
_LLAMA_4 = CallSyntax("NAME(", ")", _PYTHON, opening="[", separator=", ", closing="]", unmarked=True)
_LLAMA_4_TAGGED = replace(_LLAMA_4, opening="<|python_start|>[", closing="]<|python_end|>", unmarked=False)
_LFM2 = replace(_LLAMA_4, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>", unmarked=False)
_OLMO = CallSyntax("NAME(", ")", _PYTHON, opening="<function_calls>", separator="\n", closing="</function_calls>")
_GEMMA = CallSyntax("<|tool_call>call:NAME{", "}<tool_call|>", Literals(":", ",", quote='<|"|>'))
PROBE_NAME = "tally0x"


def _dsml(block: str, space: str = "") -> CallSyntax:
    """DeepSeek's markup from V3.2 on. Each version names the outer block differently."""
    tag = f"｜DSML｜{space}"
    return CallSyntax(
        f'<{tag}invoke name="NAME">\n',
        f"</{tag}invoke>\n",
        Tags(f'<{tag}parameter name="KEY" string="ISSTRING">', f"</{tag}parameter>\n"),
        opening=f"<{tag}{block}>\n",
        closing=f"</{tag}{block}>",
    )


GENERIC = Family("generic", (_HERMES,), _THINK, _COMMON)
"""For a template that shows no syntax of its own."""

_FAMILIES = (
    Family("qwen3-coder", (_QWEN_CODER,), _THINK, (replace(_QWEN_CODER, head="<function=NAME>"), _HERMES)),
    Family("glm", (_GLM,), _THINK, (_HERMES,)),
    Family("hermes", (_HERMES,), _THINK, _COMMON, signature="<tool_call>"),
    Family("deepseek-v3", (_DEEPSEEK_V3,), _THINK),
    Family("deepseek-v3.1", (_DEEPSEEK_V3_1,), _THINK),
    Family("deepseek-v3.2", (_dsml("function_calls"),), _THINK),
    Family("deepseek-v4", (_dsml("tool_calls"),), _THINK),
    Family("deepseek-v4.1", (_dsml("calls", " "),), _THINK),
    Family("kimi-k2", (_KIMI,), _THINK, signature="<|tool_calls_section_begin|>", call_id="functions.NAME:CALLID"),
    Family("gpt-oss", _HARMONY, _ANALYSIS, _HARMONY_VARIANTS, signature="<|channel|>final"),
    Family("lfm2", (_LFM2,), _THINK, signature="List of tools: "),
    Family("olmo3", (_OLMO,), _THINK),
    Family("gemma4", (_GEMMA,), Reasoning("<|channel>thought", "<channel|>")),
    Family("mistral", (_MISTRAL, _MISTRAL_WITH_ID), Reasoning("[THINK]", "[/THINK]"), _COMMON, signature="[THINK]"),
    Family("mistral-nemo", (_MISTRAL_LIST,), _THINK, _COMMON),
    Family("llama3", (_LLAMA_3, _LLAMA_3_TAGGED), _THINK, _COMMON),
    Family("llama4", (_LLAMA_4, _LLAMA_4_TAGGED), _THINK, _COMMON),
    GENERIC,
    Family("plain", (), None),
)
FAMILIES = {family.name: family for family in _FAMILIES}
"""A template belongs to the first that fits it, so the unmarked syntaxes come last."""


@cache
def markers(name: str, *, calls: bool, reasoning: bool) -> str:
    """A text that holds every special token which has to keep its bytes, for calls or reasoning to be read."""
    family = FAMILIES[name]
    strings = [s for syntax in (*family.calls, *family.also_reads, *_COMMON) for s in syntax.strings] if calls else []
    if reasoning and family.reasoning:
        strings += [family.reasoning.opening, family.reasoning.closing, *family.reasoning.framing]
    return "\0".join(strings)


def shown_markers(options: OutputOptions) -> str:
    """The `markers` of a request's text."""
    if options.special_tokens:
        return ALL_MARKERS
    return markers(options.reply_format, calls=options.tools, reasoning=options.separate_reasoning)


def family_of(reply_format: str, sample_call: str, source: str) -> Family:
    """`sample_call` is what the template renders of a call, and `source` is the template itself."""
    if reply_format != "auto":
        if reply_format not in FAMILIES:
            raise TallyError(f"reply_format must be one of auto, {', '.join(FAMILIES)}, got {reply_format!r}")
        return FAMILIES[reply_format]
    compact = "".join(sample_call.split())
    by_call = (family for family in FAMILIES.values() if any(_is_in(syntax, compact) for syntax in family.calls))
    by_signature = (family for family in FAMILIES.values() if family.signature and family.signature in source)
    return next(by_call, None) or next(by_signature, GENERIC)


def _is_in(syntax: CallSyntax, compact: str) -> bool:
    """Whether a rendered call, with its white space removed, is in this syntax."""
    head = re.escape("".join((syntax.opening + syntax.head).split()))
    # A list of the tools can look like a call, up to where the probe's argument comes.
    return bool(re.search(head.replace(CALL_ID, r"\w+").replace(NAME, PROBE_NAME) + r"[^{}]{0,40}?\{?.?key", compact))
