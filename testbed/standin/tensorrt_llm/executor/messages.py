"""What the proxy and the first rank send each other. Everything is pickled, logits processors too."""

import pickle
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any


@dataclass(slots=True)
class Submission:
    request_id: int
    prompt: list[int]
    params: Any
    streaming: bool
    salt: str | None
    lora: Any
    images: Any = None  # the processor's tensors. The prefix cache does not know them, as after hashing has failed


@dataclass(slots=True)
class Abort:
    request_id: int


@dataclass(slots=True)
class Response:
    """What a request gained."""

    request_id: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    finish_reason: str | None = None
    stop_id: int | None = None
    cached_tokens: int = 0
    perf_metrics: Any = None
    context_logits: Any = None
    prompt_logprobs: list[Any] | None = None
    error: str | None = None


def send(connection: Connection, message: Any) -> None:
    connection.send_bytes(pickle.dumps(message))  # `Connection.send` would put tensors into shared memory


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
