"""How an API declares itself to the application."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from fastapi import Response

from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.fields import RequestBody


@dataclass(frozen=True)
class Route:
    path: str
    endpoint: Callable[..., Awaitable[Response]]  # as FastAPI takes it
    body: type[RequestBody] | None = None  # with one the method is POST, and otherwise GET
    public: bool = False  # needs no key


@dataclass(frozen=True)
class Api:
    routes: Sequence[Route]
    error_response: Callable[[ApiError, str], Response] | None = None
    """From an error and the request's id, for the routes and all paths below them. The default is OpenAI's form."""
