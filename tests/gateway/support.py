"""Ways to talk to a gateway, and to start one more in front of a running server."""

import asyncio
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from testbed.in_process import in_process_gateway
from tests.harness import TALLY, free_ports, wait_for
from triton_tally.settings import Settings

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RERANK = "/v1/rerank"
PLAIN_HTTP = {"verify": False}  # or each client would take 40 ms to load certificates that it has no use for
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def says(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def events(response: HTTPResponse) -> list[Any]:
    data = [event.removeprefix(b"data: ") for event in response.read().split(b"\n\n") if event[:1] not in b":"]
    return ["[DONE]" if event == b"[DONE]" else json.loads(event) for event in data]


def strictly(kind: type, answer: openai.BaseModel) -> dict[str, Any]:
    """The answer's JSON, once it fits the `openai` package's type but for the nulls that OpenAI sends too."""
    data = answer.to_dict(warnings=False)
    checked = json.loads(json.dumps(data))
    for choice in checked["choices"] if kind is Completion else ():
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        if choice["logprobs"] and choice["logprobs"]["token_logprobs"][:1] == [None]:
            del choice["logprobs"]["token_logprobs"][0], choice["logprobs"]["top_logprobs"][0]
    kind.model_validate(checked, strict=True)
    return data


class Api:
    def __init__(self, url: str, key: str = "unused", asynchronous: bool = False) -> None:
        self.url, self.port, self._asynchronous = url, urlsplit(url).port, asynchronous
        http = openai.DefaultHttpxClient(**PLAIN_HTTP)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=http)

    def create(self, resource: str, **fields: Any) -> Any:
        """The answer of a resource such as `chat.completions`, or a list of its chunks."""
        if not self._asynchronous:
            answer = attrgetter(resource)(self.client).create(**fields)
            return list(answer) if fields.get("stream") else answer

        async def ask() -> Any:
            url, key, http = self.client.base_url, self.client.api_key, openai.DefaultAsyncHttpxClient(**PLAIN_HTTP)
            async with openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http) as client:
                answer = await attrgetter(resource)(client).create(**fields)
                return [chunk async for chunk in answer] if fields.get("stream") else answer

        return asyncio.run(ask())

    def chat(self, text: str | list, **fields: Any) -> Any:
        """The validated answer, or its chunks."""
        messages = says(text) if isinstance(text, str) else text
        answer = self.create("chat.completions", model="ensemble", messages=messages, **fields)
        if fields.get("stream"):
            return [strictly(ChatCompletionChunk, chunk) for chunk in answer]
        return strictly(ChatCompletion, answer)

    def complete(self, prompt: Any, **fields: Any) -> Any:
        answer = self.create("completions", model="ensemble", prompt=prompt, **fields)
        return [strictly(Completion, c) for c in answer] if fields.get("stream") else strictly(Completion, answer)

    def send(self, path: str, body: Any = None, **headers: str) -> HTTPConnection:
        """A dict goes as JSON, with the model filled in. Anything else goes as it is."""
        if isinstance(body, dict):
            body = json.dumps({"model": "ensemble"} | body)
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        response = self.send(path, body, **headers).getresponse()
        return response.status, json.loads(response.read())


def join(chunks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A stream's choices, each as `text`, `logprobs` and `finish_reason`."""
    joined: dict[int, dict[str, Any]] = {}
    for part in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = joined.setdefault(part["index"], {"text": "", "logprobs": {}, "finish_reason": None})
        assert whole["finish_reason"] is None, "something came after the finish"
        whole["text"] += part["delta"].get("content", "") if "delta" in part else part["text"]
        whole["finish_reason"] = part["finish_reason"]
        for name, column in (part["logprobs"] or {}).items():
            whole["logprobs"].setdefault(name, []).extend(column)
    return [{"index": index} | joined[index] for index in sorted(joined)]


@contextmanager
def gateway_in_process(triton: str, key: str = "", **settings: Any) -> Iterator[Api]:
    """For a test that needs neither the gateway's process nor its log."""
    with in_process_gateway(triton, Settings(**{"database": "none", "request_log": False} | settings), key) as url:
        yield Api(url, key or "unused")


@dataclass
class Gateway:
    api: Api
    process: subprocess.Popen
    log: Path


@contextmanager
def gateway(triton: str, *flags: str, key: str = "") -> Iterator[Gateway]:
    (port,) = free_ports(1)
    command = [*TALLY, "gateway", "--url", triton, "--openai-port", str(port)]
    api = Api(f"http://127.0.0.1:{port}", key or "unused")
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | {"TALLY_API_KEY": key}
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log, env=environment)

        def answers() -> bool:
            assert process.poll() is None, Path(log.name).read_text()
            with suppress(ConnectionError):
                return bool(api.call("/openapi.json"))
            return False

        try:
            wait_for(answers)
            yield Gateway(api, process, Path(log.name))
        finally:
            process.kill()
            process.wait()
