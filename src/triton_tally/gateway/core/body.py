"""From the bytes of a request to its top-level fields, which stay JSON until someone needs their values."""

import json
from typing import Any

import msgspec
import numpy as np
from fastapi import Request

from triton_tally.gateway.core.errors import ApiError
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.runtime.files import document_text
from triton_tally.settings import Settings

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_MARKS_ALWAYS_ALLOWED = 1_000_000
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


async def read_body(request: Request, limit: int) -> bytes:
    size = int(request.headers.get("content-length", 0))
    chunks: list[bytes] = []
    if size <= limit:
        size = 0
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
    if size > limit:
        message = f"The body must have at most {limit} bytes (max_body_bytes), got at least {size}"
        raise ApiError(413, message, code="request_too_large")
    return b"".join(chunks)


def split_fields(body: bytes, settings: Settings) -> dict[str, msgspec.Raw]:
    """The fields of a JSON object, less those that are null, which OpenAI takes to mean absent."""
    _check_structure(body, settings)
    try:
        fields = _FIELDS.decode(document_text(body).encode())  # msgspec does not check the text that it skips
    except msgspec.ValidationError:
        raise InvalidRequest("The body must be a JSON object") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise _field_at_fault(body) or InvalidRequest(f"The body must be valid JSON in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if memoryview(value) != b"null"}


def _check_structure(body: bytes, settings: Settings) -> None:
    """Done without parsing, since a parser holds the GIL, and with it every stream, until it has finished."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"')) & (marks != ord('"'))]
    # A prompt of ids has a value for each, so the limit on prompts is the one to raise.
    if len(marks) > (limit := max(settings.max_prompt_chars, _MARKS_ALWAYS_ALLOWED)):
        rule = f"must have at most {limit} JSON commas and brackets (max_prompt_chars)"
        raise InvalidRequest(f"The body {rule}, got {len(marks)}")
    if (depth := np.cumsum(_DEPTH_STEP[marks]).max(initial=0)) > settings.max_json_depth:
        rule = f"must nest at most {settings.max_json_depth} deep (max_json_depth)"
        raise InvalidRequest(f"The body {rule}, got {depth}")


def _field_at_fault(body: bytes) -> InvalidRequest | None:
    """Name the field that spoils a body, by reading it again with a parser that lets such things through."""
    try:
        fields = json.loads(document_text(body, "surrogateescape"))
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    faults = (_fault(name, value) for name, value in fields.items() if name.isidentifier())
    return next(filter(None, faults), None)


def _fault(name: str, value: Any) -> InvalidRequest | None:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as error:
        return refuse(name, "must be valid UTF-8, with no lone surrogate", error.object[error.start])
    except ValueError:
        return InvalidRequest(f"{name} must hold only finite numbers, got NaN or infinity", name)
    return None
