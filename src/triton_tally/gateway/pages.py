"""Serves the files of `static/`. They need no key."""

from collections.abc import Awaitable, Callable, Iterator
from importlib.resources import files

from fastapi import Request, Response

Endpoint = Callable[[Request], Awaitable[Response]]

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def page_routes() -> Iterator[tuple[str, Endpoint]]:
    """`index.html` is at `/`, `NAME.html` at `/NAME`, and a style or a script under its own name."""
    for file in (files("triton_tally.gateway") / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "" if file.name == "index.html" else file.name.removesuffix(".html")
            yield f"/{path}", _endpoint(file.read_bytes(), media_type)


def _endpoint(content: bytes, media_type: str) -> Endpoint:
    async def serve(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return serve
