"""The inputs of guided decoding, which make the answer match a schema, regex, list of choices or grammar."""

from triton_tally.preprocess.gbnf import as_lark
from triton_tally.preprocess.inputs import Values
from triton_tally.preprocess.json_input import parse_json
from triton_tally.protocol.engine import Guide
from triton_tally.protocol.errors import refuse
from triton_tally.protocol.limits import check_count
from triton_tally.replies.lark import escape
from triton_tally.settings import Settings

KIND, _GUIDE = "guided_decoding_guide_type", "guided_decoding_guide"


def read_guide(values: Values, settings: Settings) -> Guide | None:
    kind, text = values.get(KIND, ""), values.get(_GUIDE, "")
    if not kind and not text:
        return None
    if kind not in ("choice", "ebnf_grammar", "json", "json_schema", "regex"):
        raise refuse(KIND, "must be choice, ebnf_grammar, json, json_schema or regex", kind)
    check_count(_GUIDE, len(text), "characters", settings.max_guide_chars, "max_guide_chars")
    if bool(text) == (kind == "json"):
        raise refuse(_GUIDE, f"must be {'empty' if text else 'given'} for the type {kind}", text)
    check_free_to_end(values, "a guide, which decides where the text ends")
    if kind == "choice":
        return Guide("regex", "|".join(map(escape, _choices(text, settings))))
    if kind == "ebnf_grammar":
        return Guide("lark", as_lark(text))
    if kind == "json_schema" and not isinstance(parse_json(text, _GUIDE, settings.max_json_depth), dict):
        raise refuse(_GUIDE, "must be a JSON object", text)
    return Guide(kind, text)


def check_free_to_end(values: Values, cause: str) -> None:
    """Once a guide's text is complete only an end id may follow, so no input may hold that back."""
    for name in ("ignore_eos", "min_tokens", "min_length"):
        if values.get(name):
            raise refuse(name, f"must be off with {cause}", values[name])


def _choices(text: str, settings: Settings) -> list[str]:
    choices = parse_json(text, _GUIDE, settings.max_json_depth)
    if not (isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)):
        raise refuse(_GUIDE, "must be a JSON list of one or more strings", text)
    return choices
