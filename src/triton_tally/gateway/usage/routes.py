"""The routes that report usage in Tally's own form: one request's, and those behind the page at `/usage`."""

import asyncio
import time
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import IO

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection

from triton_tally.gateway.core.api import Api, Route
from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.reply import json_response
from triton_tally.gateway.usage.organization import organization_usage
from triton_tally.gateway.usage.reader import Reader, visible_account, whole_number
from triton_tally.protocol.errors import refuse
from triton_tally.usage import formats, reports
from triton_tally.usage.times import now_ms

_MEDIA_TYPES = {"json": "application/json", "csv": "text/csv; charset=utf-8"}
_IN_MEMORY_BYTES = 1 << 20
_MAX_REQUESTS = 1000
_LOOKUP_SECONDS = 3.0  # a proxy asks right after its stream was cut, when the record is still on its way
_LOOKUP_PAUSE_SECONDS = 0.1


def usage_api(reader: Reader) -> Api:
    own = _UsageRoutes(reader)
    return Api(
        [
            organization_usage(reader, "/v1/organization/usage/completions", "generation"),
            organization_usage(reader, "/v1/organization/usage/embeddings", "embedding"),
            Route("/v1/usage/{request_id:path}", own.one_request),
            Route("/usage/totals", own.totals),
            Route("/usage/requests", own.recent_requests),
            Route("/usage/budgets", own.budgets),
        ]
    )


class _UsageRoutes:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def one_request(self, request: Request, request_id: str) -> Response:
        account, deadline = visible_account(request), time.monotonic() + _LOOKUP_SECONDS
        while True:
            records = await self._reader.read(lambda c: reports.request_records(c, request_id, account))
            if (records and len(records) >= records[0].parts) or time.monotonic() > deadline:
                break
            await asyncio.sleep(_LOOKUP_PAUSE_SECONDS)
        if not records:
            message = f"No usage is on record for {request_id[:200]!r}: it is unknown, was refused, or has not ended"
            raise ApiError(404, message, "request_id", "not_found")
        return json_response(reports.merged(records))

    async def totals(self, request: Request) -> Response:
        given = request.query_params
        only = {} if (account := visible_account(request)) is None else {"account": [account]}
        query = reports.read_query(given.get("by", ""), given.get("since"), given.get("until"), only)
        if (form := given.get("format", "json")) not in _MEDIA_TYPES:
            raise refuse("format", "must be json or csv", form)

        def spool(connection: Connection) -> IO[bytes]:
            """To a file first, so that a slow client does not keep a transaction open."""
            file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
            columns = reports.columns(connection, query)
            for text in formats.WRITERS[form](reports.totals(connection, query), columns):
                file.write(text.encode())
            return file

        headers = {"content-disposition": 'attachment; filename="usage.csv"'} if form == "csv" else {}
        return StreamingResponse(_blocks(await self._reader.read(spool)), 200, headers, _MEDIA_TYPES[form])

    async def recent_requests(self, request: Request) -> Response:
        limit, account = whole_number(request, "limit", 50, 1, _MAX_REQUESTS), visible_account(request)
        return json_response(await self._reader.read(lambda c: reports.recent_requests(c, limit, account)))

    async def budgets(self, request: Request) -> Response:
        return json_response(await self._reader.read(lambda c: reports.budgets(c, visible_account(request), now_ms())))


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while block := file.read(_IN_MEMORY_BYTES):
            yield block
