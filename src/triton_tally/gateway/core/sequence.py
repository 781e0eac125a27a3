"""One sequence of an answer, as it grows."""

from triton_tally.gateway.core.plan import Columns, Delta, Usage
from triton_tally.gateway.upstream.client import Response
from triton_tally.protocol.errors import Unavailable
from triton_tally.replies.calls.reader import CallReader
from triton_tally.replies.policy import ToolPolicy
from triton_tally.replies.table import FAMILIES

OUTPUTS = (
    *("text_output", "finish_reason", "sequence_index"),
    *("input_token_len", "output_token_len", "cached_token_len", "reasoning_token_len"),
)


class RunningSequence:
    """Gathers responses until they are taken, so those that arrive while the client is busy are merged."""

    def __init__(self, index: int, tools: ToolPolicy | None, usage: Usage) -> None:
        """What the sequence generates is added to `usage`."""
        self.index = index
        self.finish_reason: str | None = None
        self._tools, self._usage = tools, usage
        self._reader: CallReader | None = None
        self._last_response: Response | None = None
        self._completion_tokens = self._reasoning_tokens = 0
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._columns: Columns = {}

    def add(self, response: Response, columns: Columns) -> None:
        if "finish_reason" in response:
            reason = response["finish_reason"].item().decode()
            if reason == "cancelled":
                raise Unavailable("The server cancelled the generation")
            self.finish_reason, self._last_response = reason, response
        self._count(response)
        self._text.append(response["text_output"].item().decode())
        if "reasoning_output" in response:
            self._reasoning.append(response["reasoning_output"].item().decode())
        if self._tools and "reply_format" in response:
            family = FAMILIES[response["reply_format"].item().decode()]
            self._reader = CallReader(family, self._tools) if family.calls else None
        for name, column in columns.items():
            self._columns.setdefault(name, []).extend(column)

    def take(self, *, cut: bool = False) -> Delta:
        """What has come since the last call. With `cut`, text that might have become a call is not held back."""
        reasoning, text = "".join(self._reasoning), "".join(self._text)
        delta = Delta(self.index, reasoning, text, (), self._columns, self.finish_reason, self._last_response, cut)
        self._reasoning, self._text, self._columns, self._last_response = [], [], {}, None
        if self._reader:
            delta.text, delta.calls = self._reader.read(delta.text, cut or self.finish_reason is not None)
            if self.finish_reason == "stop" and self._reader.called:
                delta.finish_reason = "tool_calls"
        return delta

    def _count(self, response: Response) -> None:
        generated = response["output_token_len"].item()
        self._usage.completion_tokens += generated - self._completion_tokens
        self._completion_tokens = generated
        if "reasoning_token_len" in response:
            reasoned = response["reasoning_token_len"].item()
            self._usage.reasoning_tokens += reasoned - self._reasoning_tokens
            self._reasoning_tokens = reasoned
