"""Takes each sequence's tokens to its client, and ends and counts each request however it goes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol

from triton_tally.generate.accounting import Accounting
from triton_tally.generate.ack_tracker import AckTracker, SendFence
from triton_tally.generate.metrics import MetricsBuffer
from triton_tally.generate.pacer import LARGE_LOG_PROBS, LargeResponses, Pacer
from triton_tally.generate.requests import OpenRequest, OpenSequence, Responder, try_fail, try_send
from triton_tally.protocol.acks import Ack, AckStatus
from triton_tally.protocol.errors import RequestError, as_request_error
from triton_tally.protocol.messages import Chunk
from triton_tally.usage.record import shown


class AckSource(Protocol):
    def new_ack_id(self) -> bytes: ...

    def received(self) -> Iterable[Ack]: ...

    def confirm(self, ack: Ack) -> None: ...


class Delivery:
    """A sequence is open until its last chunk is taken. One that finished is counted when that chunk is acknowledged.

    `closed` is called for each sequence as it stops being open.
    """

    def __init__(
        self,
        acks: AckSource,
        send_fence: SendFence,
        metrics: MetricsBuffer,
        accounting: Accounting,
        pacer: Pacer | None,
        closed: Callable[[OpenSequence], None],
        clock: Callable[[], float],
    ) -> None:
        self._acks, self._tracker, self._metrics = acks, AckTracker(send_fence), metrics
        self._paced, self._pacer, self._large = pacer is not None, pacer or Pacer(rests=False), LargeResponses()
        self._accounting, self._closed, self._clock = accounting, closed, clock
        self.open: dict[int, OpenSequence] = {}
        self._uncounted: set[OpenSequence] = set()  # finished, with the last ack still to come
        self._after_metrics: list[Callable[[], object]] = []
        self._to_confirm: Ack | None = None  # the latest ack that ended a sequence

    @property
    def unsent_log_probs(self) -> int:
        return self._large.waiting_log_probs

    @property
    def waits_for_metrics(self) -> bool:
        return bool(self._after_metrics or self._to_confirm)

    def offer(self, sequence: OpenSequence) -> None:
        """The sequence has new tokens, or has finished."""
        output = sequence.output
        if output.responses and self._paced:
            self._pacer.offer(sequence.key, output.finish_reason is not None)
        else:
            self._respond(sequence)

    def send_due(self) -> None:
        for ack in self._acks.received():
            self._take_ack(ack)
        for sequence, again in self._tracker.missed():
            self._miss_ack(sequence, again)
        now = self._clock()
        while (key := self._pacer.next_turn(now)) is not None:
            self._respond(self.open[key])
        while (key := self._large.next_turn()) is not None:
            if not (self._may_respond(self.open[key]) and self._send(self.open[key])):
                self._large.end_turn(key)
        self._tracker.fence_if_overdue(now)

    def metrics_published(self) -> None:
        """Release the last responses and errors, which wait so that a client that has one is in the counters."""
        if self._to_confirm:
            self._acks.confirm(self._to_confirm)
            self._to_confirm = None
        calls, self._after_metrics = self._after_metrics, []
        for call in calls:
            call()

    def refuse(self, responder: Responder, error: RequestError) -> None:
        """End a request that was not admitted."""
        self._metrics.refused(error.kind)
        self._after_metrics.append(partial(try_fail, responder, error))

    def cancel(self, request: OpenRequest) -> None:
        while request.sequences:
            request.sequences[0].output.cancel()
            self._send(request.sequences[0])

    def fail(self, request: OpenRequest, error: Exception) -> None:
        if request.sequences:
            self._fail(request, as_request_error(error))

    def _fail(self, request: OpenRequest, error: RequestError) -> None:
        for sequence in list(request.sequences):
            self._send_held(sequence)
            self._close(sequence)
            self._count(sequence, "error", error)
        self._after_metrics.append(partial(try_fail, request.responder, error))

    def _send_held(self, sequence: OpenSequence) -> None:
        """The client pays for the tokens that were sent, so it gets the text of theirs that might have been a call."""
        if sequence.charged == sequence.on_record:  # or a chunk was lost, and the text would have a gap
            with suppress(Exception):  # the error that ends the request matters more
                if chunk := sequence.output.take_held(*sequence.charged):
                    chunk.sequence_index = sequence.index
                    sequence.request.responder.send(chunk, final=False)

    def _may_respond(self, sequence: OpenSequence) -> bool:
        return bool(sequence.output.finish_reason) or sequence.output.has_partial_response

    def _respond(self, sequence: OpenSequence) -> None:
        if not self._may_respond(sequence):
            return
        if (log_probs := sequence.output.waiting_log_probs) > LARGE_LOG_PROBS:
            self._large.offer(sequence.key, log_probs)
        else:
            self._send(sequence)

    def _send(self, sequence: OpenSequence) -> bool:
        """Send all that the sequence has, and say whether an ack is to come for it."""
        try:
            chunk = sequence.output.take_chunk()
            self._accounting.sending(sequence, chunk)
        except Exception as error:
            self.fail(sequence.request, error)
            return False
        chunk.sequence_index = sequence.index
        if chunk.finish_reason:
            self._close(sequence)
            chunk.times = sequence.times if chunk.options.perf_metrics else None
        final = not sequence.request.sequences
        if final and chunk.options.cost:
            chunk.cost = shown(sequence.request.record).get("cost", "")
        if chunk.finish_reason == "cancelled":
            self._count(sequence, "cancelled")
            self._after_metrics.append(partial(self._transmit, sequence, chunk, final=final))
            return False
        if chunk.finish_reason:
            self._uncounted.add(sequence)  # postprocessing holds its response until it is counted
        chunk.ack_id = sequence.ack_id
        return self._transmit(sequence, chunk, final=final)

    def _transmit(self, sequence: OpenSequence, chunk: Chunk, *, final: bool) -> bool:
        if error := try_send(sequence.request.responder, chunk, final=final):
            if sequence in self._uncounted:
                self._count(sequence, "error", error)
            self._fail(sequence.request, error)
        elif chunk.ack_id:
            self._accounting.sent(sequence)
            now = self._clock()
            self._pacer.sent(sequence.key, now)
            self._tracker.sent(sequence, now)
        return not error

    def _take_ack(self, ack: Ack) -> None:
        if ack.status in (AckStatus.FINISHED, AckStatus.FAILED):
            self._to_confirm = ack
        if (sequence := self._tracker.sequence_of(ack.ack_id)) is None:
            return
        sequence.request.last_ack = self._clock()
        if ack.status == AckStatus.CLIENT_LEFT:
            self._client_left(sequence)
        elif ack.status == AckStatus.FAILED:
            if sequence in self._uncounted:
                self._count(sequence, "error")
            self.fail(sequence.request, RequestError("postprocessing failed"))
        elif sequence in self._uncounted:
            if ack.status == AckStatus.FINISHED:  # and not the ack of the chunk before the last
                self._count(sequence, sequence.output.finish_reason or "error")
        else:
            self._tracker.acknowledged(sequence)
            self._pacer.acknowledged(sequence.key, sequence.request.last_ack)
            self._large.end_turn(sequence.key)

    def _miss_ack(self, sequence: OpenSequence, again: bool) -> None:
        """One missing ack may have been lost. Two in a row mean that Triton drops the request's chunks."""
        if again or sequence in self._uncounted:
            self._client_left(sequence)
        else:
            self._pacer.stop_waiting(sequence.key)
            self._large.end_turn(sequence.key)

    def _client_left(self, sequence: OpenSequence) -> None:
        if sequence in self._uncounted:
            self._count(sequence, "cancelled")
        self.cancel(sequence.request)

    def _close(self, sequence: OpenSequence) -> None:
        del self.open[sequence.key]
        sequence.request.sequences.remove(sequence)
        self._pacer.leave_line(sequence.key)
        self._large.leave_line(sequence.key)
        self._tracker.acknowledged(sequence)
        self._closed(sequence)
        self._metrics.timed(sequence.times, sequence.output.count)

    def _count(self, sequence: OpenSequence, outcome: str, error: RequestError | None = None) -> None:
        self._uncounted.discard(sequence)
        self._tracker.forget(sequence)
        self._pacer.forget(sequence.key)
        self._large.end_turn(sequence.key)
        self._accounting.ended(sequence, outcome, error)
