"""Keeps each request's usage record up to date, from its admission to its outcome."""

from collections.abc import Callable

from triton_tally.generate.requests import Groups, OpenRequest, Stream
from triton_tally.protocol.engine import Update
from triton_tally.protocol.errors import DeadlineExceeded, InvalidRequest, RequestError, Unavailable
from triton_tally.protocol.messages import Chunk, Job
from triton_tally.usage.record import OUTCOMES, Record, new_record
from triton_tally.usage.recorder import Recorder

_NOTICE_SECONDS = 2.0  # how long a cancelled request waits for its gateway's `cancel_group`


class Accounting:
    def __init__(self, recorder: Recorder, model: str, prices: str, groups: Groups, clock: Callable[[], float]) -> None:
        self._recorder, self._model, self._prices = recorder, model, prices
        self._groups, self._clock = groups, clock
        # A gateway says with `cancel_group` that its client left, and that may come after Triton has said so. If it
        # never comes, the gateway itself has died. These are the requests that wait to find out, with their deadlines.
        self._unexplained: dict[OpenRequest, float] = {}

    def admit(self, job: Job) -> Record:
        """Raises if the record cannot be kept."""
        record = new_record(job.billing, "generation", self._model, job.request.adapter, self._prices)
        self._recorder.open(record)
        return record

    def prefilling(self, stream: Stream, update: Update) -> None:
        """For each update up to the first token. The prompt is billed once, from when the engine begins on it."""
        request, record = stream.request, stream.request.record
        if stream.index:
            return
        if record.queue_ms is None:
            record.queue_ms, record.prompt_tokens = self._age_ms(request), len(stream.output.job.request.prompt)
        if update.cached_tokens is not None:
            record.cached_tokens = update.cached_tokens
        if stream.output.count:
            record.first_token_ms = self._age_ms(request)

    def sending(self, stream: Stream, chunk: Chunk) -> None:
        """Write ahead: a chunk may go out only once this has returned."""
        record = stream.request.record
        self._bill_tokens(stream)
        record.reasoning_tokens += chunk.reasoning_len - stream.billed_reasoning
        stream.billed_reasoning = chunk.reasoning_len
        self._recorder.update(record)

    def ended(self, stream: Stream, outcome: str, error: RequestError | None) -> None:
        """For each stream once. The last one ends the record."""
        request = stream.request
        self._bill_tokens(stream)
        request.outcomes.append(_outcome_of(error) if error else outcome)
        if len(request.outcomes) < stream.output.job.sequences:
            return
        record, outcome = request.record, max(request.outcomes, key=OUTCOMES.index)
        record.total_ms = self._age_ms(request)
        # A prompt is free if the server failed before its first token. If the fault was the request's it is not,
        # or a client could have its prompts cached for nothing.
        servers_fault = outcome in ("error", "interrupted") and not isinstance(error, InvalidRequest)
        if servers_fault and not (record.completion_tokens or stream.output.responses):
            record.prompt_tokens = record.cached_tokens = 0
        through_gateway = stream.output.job.billing.grant is not None
        if outcome == "cancelled" and through_gateway and not self._groups.is_cancelled(request.group, self._clock()):
            self._unexplained[request] = self._clock() + _NOTICE_SECONDS
        else:
            self._end(record, outcome)

    def tick(self) -> None:
        now = self._clock()
        for request, deadline in list(self._unexplained.items()):
            if (was_told := self._groups.is_cancelled(request.group, now)) or now > deadline:
                del self._unexplained[request]
                self._end(request.record, "cancelled" if was_told else "interrupted")

    def _bill_tokens(self, stream: Stream) -> None:
        stream.request.record.completion_tokens += stream.output.count - stream.billed_tokens
        stream.billed_tokens = stream.output.count

    def _end(self, record: Record, outcome: str) -> None:
        record.outcome = outcome
        self._recorder.end(record)

    def _age_ms(self, request: OpenRequest) -> int:
        return round((self._clock() - request.arrived) * 1000)


def _outcome_of(error: RequestError) -> str:
    if isinstance(error, DeadlineExceeded):
        return "deadline"
    return "interrupted" if isinstance(error, Unavailable) else "error"
