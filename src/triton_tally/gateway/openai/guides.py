"""The fields that hold an answer to a form: OpenAI's `response_format`, and vLLM's of today and of before."""

from typing import Any

from msgspec.json import encode
from msgspec.structs import asdict

from triton_tally.gateway.core.inputs import guide_inputs
from triton_tally.gateway.core.plan import Inputs
from triton_tally.gateway.openai.schema import GenerationRequest, ResponseFormat, StructuredOutputs
from triton_tally.protocol.errors import InvalidRequest, refuse

_GUIDE_TYPES = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "ebnf_grammar"}


def answer_guide(request: GenerationRequest) -> tuple[str, Inputs]:
    """The field to name in errors, and the inputs that it stands for. Free text has none."""
    guides = {
        "response_format": guide_inputs(_format_schema(request.response_format)),
        "structured_outputs": _structured_inputs(request.structured_outputs),
        **{f"guided_{kind}": _inputs(kind, getattr(request, f"guided_{kind}")) for kind in _GUIDE_TYPES},
    }
    given = [field for field, inputs in guides.items() if inputs] or ["response_format"]
    if len(given) > 1:
        raise InvalidRequest(f"At most one field may give the answer's form, got {' and '.join(given)}", given[-1])
    return given[0], guides[given[0]]


def _format_schema(form: ResponseFormat | None) -> dict[str, Any] | None:
    """The JSON schema that `response_format` stands for, or None for free text."""
    if form is None:
        return None
    if (form.type == "json_schema") != (form.json_schema is not None):
        message = "response_format must have json_schema if, and only if, its type is json_schema"
        raise InvalidRequest(message, "response_format")
    if form.json_schema:
        return form.json_schema.schema
    return {"type": "object"} if form.type == "json_object" else None


def _structured_inputs(options: StructuredOutputs | None) -> Inputs:
    if options is None:
        return {}
    given = {name: value for name, value in asdict(options).items() if value is not None and value is not False}
    if len(given) != 1 or not given.keys() <= {*_GUIDE_TYPES, "json_object"}:
        rule = f"must have exactly one of {', '.join(_GUIDE_TYPES)} and json_object, and nothing else"
        raise refuse("structured_outputs", rule, list(given))
    return _inputs("json", {"type": "object"}) if options.json_object else _inputs(*given.popitem())


def _inputs(kind: str, guide: str | list[str] | dict[str, Any] | None) -> Inputs:
    if guide is None or isinstance(guide, dict):
        return guide_inputs(guide)
    written = guide if isinstance(guide, str) else encode(guide)
    return {"guided_decoding_guide_type": _GUIDE_TYPES[kind], "guided_decoding_guide": written}
