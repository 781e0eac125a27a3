"""One sequence of an answer, as it grows."""

from msgspec.json import decode

from triton_tally.gateway.core.plan import Columns, Delta, Json, Usage
from triton_tally.gateway.upstream.client import Response
from triton_tally.protocol.calls import Call
from triton_tally.protocol.errors import Unavailable

OUTPUTS = (
    *("text_output", "finish_reason", "sequence_index"),
    *("input_token_len", "output_token_len", "cached_token_len", "reasoning_token_len"),
)


class RunningSequence:
    """Gathers responses until they are taken, so those that arrive while the client is busy are merged."""

    def __init__(self, index: int, usage: Usage) -> None:
        """What the sequence generates is added to `usage`."""
        self.index = index
        self.finish_reason: str | None = None
        self._usage = usage
        self._last_response: Response | None = None
        self._completion_tokens = self._reasoning_tokens = 0
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._text_length = 0
        self._calls: list[Call] = []
        self._columns: Columns = {}

    def add(self, response: Response, columns: Columns) -> None:
        if "finish_reason" in response:
            reason = response["finish_reason"].item().decode()
            if reason == "cancelled":
                raise Unavailable("The server cancelled the generation")
            self.finish_reason, self._last_response = reason, response
        self._count(response)
        if "tool_call_offsets" in response:
            self._add_calls(decode(response["tool_calls_output"].item()), response["tool_call_offsets"][0].tolist())
        self._text.append(response["text_output"].item().decode())
        self._text_length += len(self._text[-1])
        if "reasoning_output" in response:
            self._reasoning.append(response["reasoning_output"].item().decode())
        for name, column in columns.items():
            self._columns.setdefault(name, []).extend(column)

    def take(self, *, cut: bool = False) -> Delta:
        """What has come since the last call."""
        reasoning, text, last = "".join(self._reasoning), "".join(self._text), self._last_response
        delta = Delta(self.index, reasoning, text, self._calls, self._columns, self.finish_reason, last, cut)
        self._reasoning, self._text, self._calls, self._columns = [], [], [], {}
        self._text_length, self._last_response = 0, None
        return delta

    def _add_calls(self, deltas: list[Json], offsets: list[int]) -> None:
        for delta, offset in zip(deltas, offsets, strict=True):
            call = Call.from_delta(delta, self._text_length + offset)
            if call.name is None and self._calls:
                self._calls[-1].arguments += call.arguments
            else:
                self._calls.append(call)

    def _count(self, response: Response) -> None:
        generated = response["output_token_len"].item()
        self._usage.completion_tokens += generated - self._completion_tokens
        self._completion_tokens = generated
        if "reasoning_token_len" in response:
            reasoned = response["reasoning_token_len"].item()
            self._usage.reasoning_tokens += reasoned - self._reasoning_tokens
            self._reasoning_tokens = reasoned
