"""OpenAI's error body, and the one place where errors get their status."""

import re
from collections.abc import Mapping

import msgspec
from fastapi import Response

from triton_tally.protocol.errors import RequestError, UnknownModel, as_request_error

_STATUSES = {"invalid_request": 400, "overloaded": 429, "unavailable": 503, "deadline": 504, "failure": 500}
_PASSING = (408, 429, 503)  # statuses whose cause may be gone at the next try


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})

    def headers(self) -> dict[str, str]:
        """OpenAI's clients retry every 5xx unless they are told not to."""
        retry = {"Retry-After": "1"} if self.status in _PASSING else {"x-should-retry": "false"}
        return retry | ({"WWW-Authenticate": "Bearer"} if self.status == 401 else {})

    def response(self) -> Response:
        return Response(self.body(), self.status, self.headers(), "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    known = as_request_error(error)
    status = 404 if isinstance(known, UnknownModel) else _STATUSES[known.kind]
    return ApiError(status, str(known), known.field, known.code or known.kind)


def renamed(error: RequestError, params: Mapping[str, str]) -> RequestError:
    """The ensemble's error, with the request's own field names in place of tensor names."""
    rule, got, value = str(error).partition(", got ")
    rule = re.sub(r"\w+", lambda word: params.get(word[0], word[0]), rule)
    return type(error)(rule + got + value, params.get(error.field or "", error.field))
