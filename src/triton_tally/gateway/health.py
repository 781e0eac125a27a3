"""`/health` and `/health/live`."""

from fastapi import Request, Response

from triton_tally.gateway.core.api import Api, Route
from triton_tally.gateway.core.gateway import gateway_of
from triton_tally.gateway.core.reply import json_response


async def health(request: Request) -> Response:
    gateway = gateway_of(request)
    await gateway.health.check()
    await gateway.access.check_server(request)
    return json_response({"status": "ok"})


async def live() -> Response:
    """The gateway itself answers, whatever state Triton is in."""
    return json_response({"status": "ok"})


API = Api([Route("/health", health, public=True), Route("/health/live", live, public=True)])
