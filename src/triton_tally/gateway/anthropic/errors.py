"""Anthropic's form of an error."""

from fastapi import Response

from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.plan import Json
from triton_tally.gateway.core.reply import json_response
from triton_tally.protocol.errors import Overloaded

_OVERLOADED = 529  # Anthropic keeps 429 for a key's own limits
_NO_THREADS = "thread_unsupported_request"  # at this code, the `anthropic` package sends the whole history instead
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
    _OVERLOADED: "overloaded_error",
}


def no_threads() -> ApiError:
    message = "thread is not supported (this server keeps no conversations: send all the messages each time)"
    return ApiError(400, message, "thread", _NO_THREADS)


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(_status(error), "invalid_request_error" if error.status < 500 else "api_error")
    details = {"details": {"error_code": error.code}} if error.code == _NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": str(error)} | details}


def error_response(error: ApiError, request_id: str) -> Response:
    return json_response(error_body(error) | {"request_id": request_id}, _status(error), error.headers)


def _status(error: ApiError) -> int:
    return _OVERLOADED if error.code == Overloaded.kind else error.status
