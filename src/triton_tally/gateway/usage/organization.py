"""OpenAI's Usage API. An account is a project, and `user_id` is the `user` that requests named."""

from collections import defaultdict

from fastapi import Request, Response

from triton_tally.gateway.core.api import Route
from triton_tally.gateway.core.plan import Json
from triton_tally.gateway.core.reply import json_response
from triton_tally.gateway.usage.reader import Reader, visible_account, whole_number
from triton_tally.protocol.errors import refuse
from triton_tally.usage import reports
from triton_tally.usage.times import DAY, END_OF_TIME, HOUR, MINUTE, SECOND, now_ms, read_time

_BUCKETS = {"1m": ("minute", MINUTE, 60, 1440), "1h": ("hour", HOUR, 24, 168), "1d": ("day", DAY, 7, 31)}
"""Our name for each width, its length, and OpenAI's default and largest page."""
_GROUPS = {"project_id": "account", "user_id": "user", "api_key_id": "key", "model": "model"}
_FILTERS = {"project_ids": "account", "user_ids": "user", "api_key_ids": "key", "models": "model"}
_CONSTANTS = {"batch": False, "service_tier": "default", "api_source": "unlabeled", "completion_window": "unlabeled"}
"""What can be grouped by as well, and is the same for all of Tally's requests."""
_MAX_FILTER_VALUES = 500


def organization_usage(reader: Reader, path: str, kind: str) -> Route:
    async def page(request: Request) -> Response:
        if (bucket_width := request.query_params.get("bucket_width", "1d")) not in _BUCKETS:
            raise refuse("bucket_width", f"must be one of {', '.join(_BUCKETS)}", bucket_width)
        unit, width, usual, most = _BUCKETS[bucket_width]
        start = _time(request, "start_time", None)
        end = _time(request, "end_time", now_ms() // SECOND + 1)
        start = max(start, _time(request, "page", 0))  # the cursor is the start of the next bucket
        first = start - start % width
        stop = min(end, first + width * whole_number(request, "limit", usual, 1, most))
        groups = _groups(request)
        by = [unit, *(_GROUPS[group] for group in groups if group in _GROUPS)]
        query = reports.Query(by, start, stop, _filters(request, kind))
        results = defaultdict(list)
        for row in await reader.read(lambda connection: list(reports.totals(connection, query))):
            results[read_time(row[unit], unit)].append(_result(row, kind, groups))
        buckets = [
            {"object": "bucket", "start_time": t // SECOND, "end_time": (t + width) // SECOND, "results": results[t]}
            for t in (range(first, stop, width) if start < stop else ())
        ]
        next_page = str(stop // SECOND) if stop < end else None
        return json_response({"object": "page", "data": buckets, "has_more": bool(next_page), "next_page": next_page})

    return Route(path, page)


def _time(request: Request, name: str, default: int | None) -> int:
    return SECOND * whole_number(request, name, default, 0, END_OF_TIME // SECOND)


def _list(request: Request, name: str) -> list[str]:
    """OpenAI's Python client writes `name[]=`, and its examples `name=`."""
    values = list(dict.fromkeys(request.query_params.getlist(name) + request.query_params.getlist(f"{name}[]")))
    if len(values) > _MAX_FILTER_VALUES:
        raise refuse(name, f"must have at most {_MAX_FILTER_VALUES} entries", len(values))
    if spoilt := next((value for value in values if "\0" in value), None):
        raise refuse(name, "must not hold a NUL", spoilt)
    return values


def _groups(request: Request) -> list[str]:
    groups = _list(request, "group_by")
    for group in groups:
        if group not in _GROUPS | _CONSTANTS:
            raise refuse("group_by", f"must list some of {', '.join(_GROUPS | _CONSTANTS)}", group)
    return groups


def _filters(request: Request, kind: str) -> dict[str, list[str]]:
    only = {label: values for name, label in _FILTERS.items() if (values := _list(request, name))}
    if (account := visible_account(request)) is not None:
        only["account"] = [account] if account in only.get("account", [account]) else []
    given = request.query_params
    matches_nothing = given.get("batch", "").lower() == "true" or given.get("api_source", "unlabeled") != "unlabeled"
    return only | {"kind": [] if matches_nothing else [kind]}


def _result(row: reports.Row, kind: str, groups: list[str]) -> Json:
    result = {"input_tokens": row["prompt_tokens"], "num_model_requests": row["requests"]}
    result |= {group: row.get(label) or None for group, label in _GROUPS.items()}
    if kind == "embedding":
        return {"object": "organization.usage.embeddings.result", **result}
    result |= {"input_cached_tokens": row["cached_tokens"], "output_tokens": row["completion_tokens"]}
    result |= {group: value if group in groups else None for group, value in _CONSTANTS.items()}
    return {"object": "organization.usage.completions.result", **result}
