"""Takes streams' tokens to their clients, and ends and counts each request however it goes."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from triton_tally.generate.accounting import Accounting
from triton_tally.generate.ack_tracker import AckTracker, SendFence
from triton_tally.generate.metrics import MetricsBuffer
from triton_tally.generate.pacer import LARGE_LOG_PROBS, LargeResponses, Pacer
from triton_tally.generate.requests import OpenRequest, Responder, Stream, try_fail, try_send
from triton_tally.protocol.acks import Ack, AckStatus
from triton_tally.protocol.errors import RequestError, as_request_error
from triton_tally.protocol.messages import Chunk


class AckSource(Protocol):
    def new_ack_id(self) -> bytes: ...

    def received(self) -> Iterable[Ack]: ...

    def confirm(self, ack: Ack) -> None: ...


class Delivery:
    """A stream is open until its last chunk is taken. One that finished is counted when that chunk is acknowledged.

    `closed` is called for each stream as it stops being open.
    """

    def __init__(
        self,
        acks: AckSource,
        send_fence: SendFence,
        metrics: MetricsBuffer,
        accounting: Accounting,
        pacer: Pacer | None,
        closed: Callable[[Stream], None],
        clock: Callable[[], float],
    ) -> None:
        self._acks, self._tracker, self._metrics = acks, AckTracker(send_fence), metrics
        self._paced, self._pacer, self._large = pacer is not None, pacer or Pacer(rests=False), LargeResponses()
        self._accounting, self._closed, self._clock = accounting, closed, clock
        self.open: dict[int, Stream] = {}
        self._uncounted: set[Stream] = set()  # finished, with the last ack still to come
        self._after_metrics: list[Callable[[], object]] = []
        self._to_confirm: Ack | None = None  # the latest ack that ended a stream

    @property
    def unsent_log_probs(self) -> int:
        return self._large.waiting_log_probs

    @property
    def waits_for_metrics(self) -> bool:
        return bool(self._after_metrics or self._to_confirm)

    def offer(self, stream: Stream) -> None:
        """The stream has new tokens, or has finished."""
        output = stream.output
        if output.responses and self._paced:
            self._pacer.offer(stream.key, output.finish_reason is not None)
        else:
            self._respond(stream)

    def send_due(self) -> None:
        for ack in self._acks.received():
            self._take_ack(ack)
        for stream, again in self._tracker.missed():
            self._miss_ack(stream, again)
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
        while request.streams:
            request.streams[0].output.cancel()
            self._send(request.streams[0])

    def fail(self, request: OpenRequest, error: Exception) -> None:
        if request.streams:
            self._fail(request, as_request_error(error))

    def _fail(self, request: OpenRequest, error: RequestError) -> None:
        for stream in list(request.streams):
            self._close(stream)
            self._count(stream, "error", error)
        self._after_metrics.append(partial(try_fail, request.responder, error))

    def _may_respond(self, stream: Stream) -> bool:
        return bool(stream.output.finish_reason) or stream.output.has_partial_response

    def _respond(self, stream: Stream) -> None:
        if not self._may_respond(stream):
            return
        if (log_probs := stream.output.waiting_log_probs) > LARGE_LOG_PROBS:
            self._large.offer(stream.key, log_probs)
        else:
            self._send(stream)

    def _send(self, stream: Stream) -> bool:
        """Send all that the stream has, and say whether an ack is to come for it."""
        try:
            chunk = stream.output.take_chunk()
            self._accounting.sending(stream, chunk)
        except Exception as error:
            self.fail(stream.request, error)
            return False
        chunk.sequence_index = stream.index
        if chunk.finish_reason:
            self._close(stream)
        final = not stream.request.streams
        if chunk.finish_reason == "cancelled":
            self._count(stream, "cancelled")
            self._after_metrics.append(partial(self._transmit, stream, chunk, final=final))
            return False
        if chunk.finish_reason:
            self._uncounted.add(stream)  # postprocessing holds its response until it is counted
        chunk.ack_id = stream.ack_id
        return self._transmit(stream, chunk, final=final)

    def _transmit(self, stream: Stream, chunk: Chunk, *, final: bool) -> bool:
        if error := try_send(stream.request.responder, chunk, final=final):
            if stream in self._uncounted:
                self._count(stream, "error", error)
            self._fail(stream.request, error)
        elif chunk.ack_id:
            self._accounting.sent(stream)
            now = self._clock()
            self._pacer.sent(stream.key, now)
            self._tracker.sent(stream, now)
        return not error

    def _take_ack(self, ack: Ack) -> None:
        if ack.status in (AckStatus.FINISHED, AckStatus.FAILED):
            self._to_confirm = ack
        if (stream := self._tracker.stream_of(ack.ack_id)) is None:
            return
        stream.request.last_ack = self._clock()
        if ack.status == AckStatus.CLIENT_LEFT:
            self._client_left(stream)
        elif ack.status == AckStatus.FAILED:
            if stream in self._uncounted:
                self._count(stream, "error")
            self.fail(stream.request, RequestError("postprocessing failed"))
        elif stream in self._uncounted:
            if ack.status == AckStatus.FINISHED:  # and not the ack of the chunk before the last
                self._count(stream, stream.output.finish_reason or "error")
        else:
            self._tracker.acknowledged(stream)
            self._pacer.acknowledged(stream.key, stream.request.last_ack)
            self._large.end_turn(stream.key)

    def _miss_ack(self, stream: Stream, again: bool) -> None:
        """One missing ack may have been lost. Two in a row mean that Triton drops the request's chunks."""
        if again or stream in self._uncounted:
            self._client_left(stream)
        else:
            self._pacer.stop_waiting(stream.key)
            self._large.end_turn(stream.key)

    def _client_left(self, stream: Stream) -> None:
        if stream in self._uncounted:
            self._count(stream, "cancelled")
        self.cancel(stream.request)

    def _close(self, stream: Stream) -> None:
        del self.open[stream.key]
        stream.request.streams.remove(stream)
        self._pacer.leave_line(stream.key)
        self._large.leave_line(stream.key)
        self._tracker.acknowledged(stream)
        self._closed(stream)
        self._metrics.timed(stream.request.arrived, stream.first_token, self._clock(), stream.output.count)

    def _count(self, stream: Stream, outcome: str, error: RequestError | None = None) -> None:
        self._uncounted.discard(stream)
        self._tracker.forget(stream)
        self._pacer.forget(stream.key)
        self._large.end_turn(stream.key)
        self._accounting.ended(stream, outcome, error)
