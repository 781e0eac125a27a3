"""Asks the Responses and Messages routes, and holds every answer to the official packages' types and stream helpers."""

import json
from functools import cache

import anthropic
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.gateway.support import PLAIN_HTTP

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
INPUT_TOKENS, COUNT_TOKENS = f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"


@cache
def _adapter(kind):
    return TypeAdapter(kind)


def typed(kind, data):
    return _adapter(kind).validate_json(json.dumps(data), strict=True)


def named_events(body):
    """Each event's data, once its `event:` line is seen to have its type."""
    events = []
    for lines in filter(None, body.decode().split("\n\n")):
        if lines.startswith((":", "event: ping")):  # a keep-alive, on a slow machine
            continue
        name, data = lines.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def response_of(events):
    """The last event's response, once the events before it are seen to build the same items."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    helper, items = ResponseStreamState(input_tools=omit, text_format=omit), []
    for event in events:
        helper.handle_event(typed(ResponseStreamEvent, event))
        if event["type"] == "response.output_item.added":
            items.append({"id": event["item"]["id"], "text": "", "logprobs": []})
        elif event["type"].endswith(".delta"):
            assert (event["item_id"], event["output_index"]) == (items[-1]["id"], len(items) - 1)
            items[-1]["text"] += event["delta"]
            items[-1]["logprobs"] += event.get("logprobs", [])
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert items == [
        {"id": item["id"], "text": _text_of(item), "logprobs": item.get("content", [{}])[0].get("logprobs", [])}
        for item in response["output"]
    ]
    if response["status"] != "failed":
        assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    return response


def _text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def items_of(response):
    """Each item's type and text."""
    return [(item["type"], _text_of(item)) for item in response["output"]]


def message_of(events):
    """As the package's stream helper rebuilds it."""
    message, buffers = None, {}
    for event in events:
        if event["type"] == "error":
            typed(ErrorResponse, event)
        else:
            event = typed(RawMessageStreamEvent, event)
            message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    blocks = [
        [event["index"] for event in events if event["type"] == f"content_block_{end}"] for end in ("start", "stop")
    ]
    assert events[-1]["type"] == "error" or (events[-1]["type"], blocks[1]) == ("message_stop", blocks[0])
    return {name: value for name, value in message.to_dict().items() if name != "stop_details"}


def read_answer(path, answer, stream):
    body = answer.read()
    assert answer.status == 200, body
    if stream:
        return (response_of if path == RESPONSES else message_of)(named_events(body))
    typed(Response if path == RESPONSES else Message, json.loads(body))
    return json.loads(body)


def ask_both_ways(api, path, fields):
    """The whole answer, once the streamed one is seen to be the same."""
    whole, streamed = (
        read_answer(path, api.send(path, fields | {"stream": stream}).getresponse(), stream) for stream in (False, True)
    )
    assert without_ids(whole) == without_ids(streamed)
    return whole


def without_ids(value):
    """And without times."""
    if isinstance(value, dict):
        return {k: without_ids(v) for k, v in value.items() if k not in ("id", "call_id", "created_at", "completed_at")}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def anthropic_client(api, **options):
    http = anthropic.DefaultHttpxClient(**PLAIN_HTTP)
    return anthropic.Anthropic(base_url=api.url, max_retries=0, http_client=http, **({"api_key": "unused"} | options))
