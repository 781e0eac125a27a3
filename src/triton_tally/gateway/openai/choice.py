"""One choice of an answer, as it grows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from triton_tally.client import Response
from triton_tally.gateway.openai.logprobs import Columns
from triton_tally.protocol.errors import Unavailable

OUTPUTS = (
    *("text_output", "finish_reason", "sequence_index"),
    *("input_token_len", "output_token_len", "cached_token_len", "reasoning_token_len"),
)

Json = dict[str, Any]


class Choice(ABC):
    """Gathers responses until they are taken, so those that arrive while the client is busy are merged."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, index: int, columns: Sequence[str]) -> None:
        self.index = index
        self.finish_reason: str | None = None
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = self.reasoning_tokens = 0
        self._text: list[str] = []
        self._logprobs: Columns = {name: [] for name in columns}

    def entries_of(self, response: Response) -> Columns:
        """The response's logprobs as JSON. It changes nothing here, so a large response's can be made on a thread."""
        entries: Columns = {name: [] for name in self._logprobs}
        if entries:
            self._add_logprobs(entries, response)
        return entries

    def add(self, response: Response, entries: Columns) -> None:
        if "finish_reason" in response:
            reason = response["finish_reason"].item().decode()
            if reason == "cancelled":
                raise Unavailable("The server cancelled the generation")
            self.finish_reason = reason
            self.prompt_tokens = response["input_token_len"].item()
            self.cached_tokens = response["cached_token_len"].item()
            self.completion_tokens = response["output_token_len"].item()
        if "reasoning_token_len" in response:
            self.reasoning_tokens = response["reasoning_token_len"].item()
        self._text.append(response["text_output"].item().decode())
        for name, column in entries.items():
            self._logprobs[name] += column

    @abstractmethod
    def whole(self) -> Json:
        """The finished choice."""

    @abstractmethod
    def deltas(self, *, cut: bool = False) -> list[Json]:
        """What has come since the last call, as the choices of stream chunks. With `cut`, nothing is held back."""

    @abstractmethod
    def _add_logprobs(self, entries: Columns, response: Response) -> None: ...

    def _take(self) -> tuple[str, Columns | None]:
        text, logprobs = "".join(self._text), self._logprobs
        self._text, self._logprobs = [], {name: [] for name in logprobs}
        return text, logprobs or None
