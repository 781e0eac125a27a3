"""The web application: paths, the key, errors and the page."""

import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_tally.gateway.core.errors import ApiError, as_api_error
from triton_tally.gateway.openai.routes import Routes
from triton_tally.gateway.openai.schema import ChatRequest, CompletionRequest, EmbeddingRequest
from triton_tally.gateway.security import with_cors
from triton_tally.protocol.errors import RequestError
from triton_tally.settings import Settings

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/api.js": ("api.js", "text/javascript"),
    "/tokens.js": ("tokens.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def make_app(routes: Routes, api_key: str, settings: Settings) -> ASGIApp:
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(title="Tally", docs_url=None, redoc_url=None)
    api = APIRouter(prefix="/v1", dependencies=[Depends(_key_check(api_key))] if api_key else [])
    posts = {
        ChatRequest: ("/chat/completions", routes.chat),
        CompletionRequest: ("/completions", routes.completions),
        EmbeddingRequest: ("/embeddings", routes.embeddings),
    }
    schemas, components = msgspec.json.schema_components(posts, ref_template="#/components/schemas/{name}")
    for (path, route), schema in zip(posts.values(), schemas, strict=True):
        api.add_api_route(path, route, methods=["POST"], openapi_extra=_takes(schema))
    api.add_api_route("/models", routes.models)
    api.add_api_route("/models/{name:path}", routes.model)
    app.include_router(api)
    app.add_api_route("/health", routes.health)
    app.add_api_route("/health/live", routes.live)
    for path, (name, media_type) in _PAGE_FILES.items():
        app.add_route(path, _page_file(name, media_type), include_in_schema=False)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    description = app.openapi()
    description.setdefault("components", {}).setdefault("schemas", {}).update(components)
    app.openapi = lambda: description  # type: ignore[method-assign]
    return _with_request_ids(with_cors(app, settings))


def new_request_id() -> bytes:
    return b"req_" + secrets.token_hex(16).encode()


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    """Around the whole application, since Starlette sends a 500 from outside any middleware."""

    async def stamped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", new_request_id())]
            await send(message)

        await app(scope, receive, send_stamped)

    return stamped


def _takes(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _key_check(api_key: str) -> Callable[[Request], Awaitable[None]]:
    # Digests have one length, so the comparison does not give away the key's.
    expected = hashlib.sha256(api_key.encode(errors="surrogateescape")).digest()

    async def check(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        given = hashlib.sha256(key.strip()).digest()
        if not (hmac.compare_digest(given, expected) and scheme.lower() == b"bearer"):
            message = "The API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    return check


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (files("triton_tally.gateway") / "static" / name).read_bytes()

    async def serve(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return serve


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body ended early").response()
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}").response()
        response.headers.update(error.headers or {})
        return response
    return as_api_error(error).response()
