"""Each field of a request is honoured, refused by name, or has no bearing on the answer."""

import difflib
from functools import cache
from typing import Any, TypeVar

import msgspec

from triton_tally.gateway.body import split_fields
from triton_tally.gateway.schema import ChatRequest, CompletionRequest, EmbeddingRequest
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.protocol.tensors import INPUTS
from triton_tally.settings import Settings

Parsed = TypeVar("Parsed", bound=msgspec.Struct)

# They concern billing, storage and speed. Listed so that none is mistaken for a misspelling.
HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}

# Options of OpenAI and of other servers that would change the answer, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "beam_width": (1,),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "modalities": (["text"],),
    "moderation": (),
    "no_repeat_ngram_size": (0,),
    "prompt_logprobs": (),
    "reasoning": (),
    "reasoning_effort": ("none",),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_sequences": ([],),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_REQUESTS = (ChatRequest, CompletionRequest, EmbeddingRequest)
_ELSEWHERE = set(INPUTS).union(*(request.__struct_fields__ for request in _REQUESTS))
_MAX_FIELDS = 256
_SHOWN_BYTES = 200


def parse_request(body: bytes, kind: type[Parsed], settings: Settings) -> Parsed:
    fields, declared = split_fields(body, settings), _declared(kind)
    if len(fields) > _MAX_FIELDS:
        raise InvalidRequest(f"The body must have at most {_MAX_FIELDS} fields, got {len(fields)}")
    values = {}
    for name, raw in fields.items():
        if name in declared:
            values[name] = decode_field(name, raw, declared[name].type)
        elif name not in HARMLESS:
            _check_stranger(name, raw, list(declared))
    for name, field in declared.items():
        if field.required and name not in values:
            raise InvalidRequest(f"{name} is required", name)
    return kind(**values)


def decode_field(name: str, raw: msgspec.Raw, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(raw)
    except msgspec.DecodeError as error:
        reason = str(error)[:_SHOWN_BYTES].replace("`$", f"`{name}")
        raise refuse(name, f"is not valid ({reason})", _Shown(raw)) from None


def _check_stranger(name: str, raw: msgspec.Raw, declared: list[str]) -> None:
    if name in UNSUPPORTED or name in _ELSEWHERE:
        if len(raw) > _SHOWN_BYTES or decode_field(name, raw, Any) not in UNSUPPORTED.get(name, ()):
            raise refuse(name, "is not supported on this route", _Shown(raw))
    elif len(name) < 64 and (close := difflib.get_close_matches(name.lower(), declared, 1, 0.8)):
        raise InvalidRequest(f"{name} is not a field of this request: did you mean {close[0]}?", name)


@cache
def _declared(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder:
    return msgspec.json.Decoder(kind)


class _Shown:
    """Prints a value in an error as the client wrote it."""

    def __init__(self, raw: msgspec.Raw) -> None:
        self._start = bytes(memoryview(raw)[:_SHOWN_BYTES])

    def __repr__(self) -> str:
        return self._start.decode(errors="ignore")
