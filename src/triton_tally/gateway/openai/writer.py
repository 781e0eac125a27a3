"""What the answers of chat and completions share: the envelope around their choices, and usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import closing
from typing import ClassVar

from msgspec.json import encode

from triton_tally.gateway.core.errors import ApiError
from triton_tally.gateway.core.plan import Delta, Json, Usage, Writer
from triton_tally.gateway.openai.errors import error_body
from triton_tally.gateway.openai.schema import GenerationRequest, StreamOptions
from triton_tally.gateway.openai.spool import ChoiceSpool


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, model: str, usage: Usage) -> None:
        super().__init__(model, usage)
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        options = (request.stream and request.stream_options) or StreamOptions()
        self._usage_in_every_chunk = options.continuous_usage_stats
        self._usage_at_end = options.include_usage or options.continuous_usage_stats
        if self._usage_at_end:
            self._head["usage"] = None

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """A finished choice of an answer that is not streamed."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> list[Json]:
        """The choices of stream chunks, one for each chunk."""

    async def whole(self, choices: AsyncIterator[Delta]) -> AsyncGenerator[bytes, None]:
        with closing(ChoiceSpool()) as spool:
            async for delta in choices:
                spool.add(delta.index, encode(self.choice(delta)))
            opening = encode(self._head)[:-1] + b',"choices":['
            for part in spool.parts(opening, b'],"usage":%b}' % encode(self._usage())):
                yield part

    def events(self, delta: Delta) -> bytes:
        head = self._head | {"usage": self._usage()} if self._usage_in_every_chunk else self._head
        return b"".join([_event(head | {"choices": [choice]}) for choice in self.chunk_choices(delta)])

    def last_events(self) -> bytes:
        usage = _event(self._head | {"choices": [], "usage": self._usage()}) if self._usage_at_end else b""
        return usage + b"data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> bytes:
        # Also inside `error`, since that is all that the `openai` package keeps of the event.
        usage = {"usage": self._usage()}
        return _event({"error": error_body(error)["error"] | usage} | usage)

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)
