"""Decides what each request costs, and gives the same counts to its usage record and to the metrics.

A client pays for what it received or walked away from, and never for a failure that it is told of.
"""

from collections.abc import Callable, Iterable

from triton_tally.generate.metrics import CACHED, CANCELLED, GENERATED, PROMPT, MetricsBuffer
from triton_tally.generate.requests import Bill, Groups, OpenRequest, OpenSequence
from triton_tally.protocol.billing import Grant
from triton_tally.protocol.engine import Update
from triton_tally.protocol.errors import RequestError
from triton_tally.protocol.messages import Chunk, Generate
from triton_tally.usage.record import COUNTS, OUTCOMES, Record, new_record, outcome_of
from triton_tally.usage.recorder import Recorder

_NOTICE_SECONDS = 2.0  # how long a cancelled request waits for its gateway's `cancel_group`
_NEXT_PART_SECONDS = 30.0  # how long a bill waits for its next prompt, which never comes if the gateway has died


class Accounting:
    def __init__(
        self,
        recorder: Recorder,
        metrics: MetricsBuffer,
        model: str,
        prices: str,
        groups: Groups,
        clock: Callable[[], float],
    ) -> None:
        self._recorder, self._metrics, self._model, self._prices = recorder, metrics, model, prices
        self._groups, self._clock = groups, clock
        self._incomplete: dict[str, Bill] = {}  # those with missing parts, by group
        self._waiting: set[Bill] = set()  # those with requests that have ended, and whose records have not

    def admit(self, job: Generate, bill: Bill | None = None) -> tuple[Record, Bill]:
        """Raises if the record cannot be kept. Prompts that are admitted together may be given one `bill`."""
        prices = self._recorder.agreed_prices(job.billing, job.request.adapter) or self._prices
        record = new_record(job.billing, "generation", self._model, job.request.adapter, prices)
        self._recorder.open(record)
        grant = job.billing.grant or Grant()
        if not bill:
            parts = grant.parts if job.group else 1
            bill = self._incomplete.pop(job.group, None) or Bill(job.group, grant.buffered, parts)
            bill.missing_parts -= 1
        bill.records.append(record)
        bill.unfinished_sequences += job.sequences
        if bill.missing_parts:
            self._incomplete[job.group], bill.next_part_by = bill, self._clock() + _NEXT_PART_SECONDS
        self._settle(bill)
        return record, bill

    def prefilling(self, sequence: OpenSequence, update: Update) -> None:
        """For each update up to the first token. The prompt is billed once, from when the engine begins on it."""
        if sequence.index:
            return
        request, record, times = sequence.request, sequence.request.record, sequence.times
        asked = sequence.output.job.request
        record.prompt_tokens, record.image_tokens = len(asked.prompt), asked.image_tokens
        record.queue_ms = _age_ms(request, times.first_scheduled)
        record.first_token_ms = _age_ms(request, times.first_token)
        if update.cached_tokens is not None:
            record.cached_tokens = update.cached_tokens

    def sending(self, chunks: Iterable[tuple[OpenSequence, Chunk]]) -> None:
        """Write ahead: the chunks may go out only once this has returned.

        A buffered answer goes on record only with its last chunk, so that a crash before that costs nothing.
        """
        records: list[Record] = []
        for sequence, chunk in chunks:
            bill = sequence.request.bill
            _put_on_record(sequence, chunk.output_len, chunk.reasoning_len)
            if chunk.finish_reason in ("stop", "length"):
                bill.unfinished_sequences -= 1
            if not bill.buffered:
                records.append(sequence.request.record)
            elif bill.is_all_sent and not bill.failure:
                records += bill.records
        if records:
            self._recorder.update(*records)

    def sent(self, sequences: Iterable[OpenSequence]) -> None:
        """A streamed chunk counts as received now. An answer in one piece does once postprocessing has it."""
        generated = 0
        for sequence in sequences:
            if not sequence.output.job.stream:
                continue
            request, bill = sequence.request, sequence.request.bill
            if request.is_prompt_charged and not (bill.is_withheld or bill.failure):  # a short cut for each step
                generated += sequence.on_record[0] - sequence.charged[0]
                sequence.charged = sequence.on_record
            else:
                _charge(sequence)
                self._count(bill)
        self._metrics.add({GENERATED: generated})

    def ended(self, sequence: OpenSequence, outcome: str, error: RequestError | None) -> None:
        """For each sequence once. `outcome` is one of the metrics' outcomes."""
        request, bill = sequence.request, sequence.request.bill
        if outcome == "error":
            _put_on_record(sequence, *sequence.charged)
        else:
            _charge(sequence)
        bill.uncounted_outcomes[outcome] += 1
        if outcome == "cancelled":
            bill.uncounted_tokens[CANCELLED] += sequence.output.count
        request.outcomes.append(outcome_of(error) if error else outcome)
        if outcome == "error" and bill.buffered:
            bill.failure = bill.failure or request.outcomes[-1]
        finished = sequence.times.last_token if outcome in ("stop", "length") else None
        request.ended = max(request.ended, finished or self._clock())
        if len(request.outcomes) == sequence.output.job.sequences:
            request.record.total_ms = _age_ms(request, request.ended)
            bill.ended.append(request)
            if "cancelled" in request.outcomes and sequence.output.job.billing.grant:
                bill.notice_by = self._clock() + _NOTICE_SECONDS
        self._settle(bill)

    def tick(self) -> None:
        for bill in list(self._incomplete.values()):
            if self._clock() > bill.next_part_by:
                self._incomplete.pop(bill.group).missing_parts = 0
        for bill in list(self._waiting):
            self._settle(bill)

    def _settle(self, bill: Bill) -> None:
        """End the records that nothing can change any more."""
        now = self._clock()
        notice = self._groups.cancellation(bill.group, now)
        if notice and notice.error and bill.is_withheld:
            bill.failure = bill.failure or outcome_of(notice.error)
        # A gateway says with `cancel_group` why it gave up, and that may come after Triton has cancelled the request.
        # If it never comes, the gateway itself has died.
        is_unexplained = bill.notice_by is not None and not notice
        is_overdue = is_unexplained and now > (bill.notice_by or 0)
        if is_overdue and bill.buffered and not bill.is_all_sent:
            bill.failure = bill.failure or "interrupted"
        is_over = len(bill.ended) == len(bill.records) and bool(notice or not bill.missing_parts)
        is_decided = (is_over or not bill.is_withheld) and (is_overdue or not is_unexplained)
        self._count(bill, is_decided=is_decided)
        if bill.failure or is_decided:
            cancelled = "interrupted" if not notice else outcome_of(notice.error) if notice.error else "cancelled"
            while bill.ended:
                self._end(bill.ended.pop(), cancelled)
        (self._waiting.add if bill.ended else self._waiting.discard)(bill)

    def _end(self, request: OpenRequest, cancelled: str) -> None:
        """`cancelled` is the outcome of a sequence that a gateway has cancelled."""
        record, bill = request.record, request.bill
        record.outcome = bill.failure or max(request.outcomes, key=OUTCOMES.index)
        if record.outcome == "cancelled" and bill.notice_by is not None:
            record.outcome = cancelled
        if bill.failure or not request.is_prompt_charged:
            for name in COUNTS:
                setattr(record, name, 0)
        bill.records.remove(record)
        self._recorder.end(record)

    def _count(self, bill: Bill, *, is_decided: bool = False) -> None:
        """A counter cannot go back, so it gets a bill's counts only when they are certain to be paid for."""
        if bill.failure:
            self._metrics.add({"error": bill.uncounted_outcomes.total()})
        elif is_decided or not bill.is_withheld:
            self._metrics.add(bill.uncounted_tokens)
            self._metrics.add(bill.uncounted_outcomes)
        else:
            return
        bill.uncounted_tokens.clear()
        bill.uncounted_outcomes.clear()


def _age_ms(request: OpenRequest, time: float | None) -> int | None:
    return None if time is None else round((time - request.arrived) * 1000)


def _put_on_record(sequence: OpenSequence, tokens: int, reasoning_tokens: int) -> None:
    record = sequence.request.record
    record.completion_tokens += tokens - sequence.on_record[0]
    record.reasoning_tokens += reasoning_tokens - sequence.on_record[1]
    sequence.on_record = tokens, reasoning_tokens


def _charge(sequence: OpenSequence) -> None:
    """The client has received what the sequence has on record, or has walked away from it."""
    request, tokens = sequence.request, sequence.request.bill.uncounted_tokens
    if not request.is_prompt_charged:
        request.is_prompt_charged = True
        tokens.update({PROMPT: request.record.prompt_tokens, CACHED: request.record.cached_tokens})
    tokens[GENERATED] += sequence.on_record[0] - sequence.charged[0]
    sequence.charged = sequence.on_record
