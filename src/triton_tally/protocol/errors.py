"""The errors that users see, and how they cross Triton.

Triton drops a step's status code, so a request's error starts with a tag that says what kind it is:
`[invalid_request:max_tokens] max_tokens must be at least 0, got -1`.
"""

import logging
import re
import traceback

_TAG = re.compile(r"\[(invalid_request|overloaded|unavailable|deadline|failure)(?::([\w.]+))?\] ")
_SHOWN = 80


class TallyError(Exception):
    """An expected failure. The `tally` command prints it as one message, with no traceback."""


class RequestError(TallyError):
    """Ends one request and no other."""

    kind = "failure"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def tagged(self) -> str:
        """The message as it travels through Triton."""
        return f"[{self.kind}:{self.field}] {self}" if self.field else f"[{self.kind}] {self}"


class InvalidRequest(RequestError):
    """The client's mistake."""

    kind = "invalid_request"


class Overloaded(RequestError):
    """The queue is full. The same request may succeed later."""

    kind = "overloaded"


class Unavailable(RequestError):
    """The server is away or shutting down."""

    kind = "unavailable"


class DeadlineExceeded(RequestError):
    """The request ran for longer than the server allows."""

    kind = "deadline"


_KINDS = {c.kind: c for c in (RequestError, InvalidRequest, Overloaded, Unavailable, DeadlineExceeded)}


def refuse(field: str, rule: str, value: object) -> InvalidRequest:
    """An error that names the field, the limit and the value: `top_k must be at least 0, got -1`."""
    shown = repr(value)
    if len(shown) > _SHOWN:
        shown = f"{shown[:_SHOWN]}..."
    return InvalidRequest(f"{field} {rule}, got {shown}", re.split(r"[^\w.]", field)[0])


def from_tagged(message: str) -> RequestError | None:
    """The error that `RequestError.tagged` wrote into a message, or None if the message is Triton's own."""
    tag = _TAG.search(message)
    return _KINDS[tag[1]](message[tag.end() :], tag[2]) if tag else None


def as_request_error(error: Exception) -> RequestError:
    """What to tell the client. Of a bug, the log gets the place but not the message, which may quote a prompt."""
    if isinstance(error, RequestError):
        return error
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("tally").error("A request failed with %s:\n%s", type(error).__name__, place)
    return RequestError(f"{type(error).__name__}: {error}")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
