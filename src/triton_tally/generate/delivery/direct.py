"""To Triton's own clients. Each request has responses of its own, so under load the streams take turns."""

from triton_tally.generate.delivery.base import Delivery, Shared
from triton_tally.generate.delivery.pacer import LargeResponses, Pacer
from triton_tally.generate.output_state import LARGE_LOG_PROBS
from triton_tally.generate.requests import OpenSequence
from triton_tally.protocol.acks import Ack, AckStatus
from triton_tally.protocol.errors import RequestError


class Direct(Delivery):
    def __init__(self, shared: Shared, pacer: Pacer) -> None:
        super().__init__(shared)
        self._pacer, self._large = pacer, LargeResponses()
        self._by_ack_id: dict[bytes, OpenSequence] = {}

    @property
    def unsent_log_probs(self) -> int:
        return self._large.waiting_log_probs

    def add(self, sequence: OpenSequence) -> None:
        super().add(sequence)
        sequence.ack_id = self._acks.new_ack_id()
        self._by_ack_id[sequence.ack_id] = sequence

    def offer(self, sequence: OpenSequence) -> None:
        output = sequence.output
        if output.responses and self._shared.paced:
            self._pacer.offer(sequence.key, output.finish_reason is not None)
        else:
            self._respond(sequence)

    def send_due(self) -> None:
        now = self._shared.clock()
        while (key := self._pacer.next_turn(now)) is not None:
            self._respond(self._open[key])
        while (key := self._large.next_turn()) is not None:
            if not (_may_respond(self._open[key]) and self._send_chunk(self._open[key])):
                self._large.end_turn(key)

    def take_ack(self, ack: Ack) -> None:
        sequence = self._by_ack_id[ack.ack_id]
        sequence.request.last_ack = self._shared.clock()
        if ack.status == AckStatus.CLIENT_LEFT:
            self._client_left(sequence)
        elif ack.status == AckStatus.FAILED:
            self._failed_in_postprocessing(sequence)
        elif sequence in self._uncounted:
            if ack.status == AckStatus.FINISHED:  # and not the ack of the chunk before the last
                self._count(sequence, sequence.output.finish_reason or "error")
        else:
            self._acks.acknowledged(ack.ack_id)
            self._pacer.acknowledged(sequence.key, sequence.request.last_ack)
            self._large.end_turn(sequence.key)

    def miss_ack(self, ack_id: bytes, *, again: bool, has_failed: bool) -> None:
        """One missing ack may have been lost. Two in a row mean that Triton drops the request's chunks."""
        sequence = self._by_ack_id[ack_id]
        if has_failed:
            self._failed_in_postprocessing(sequence)
        elif again or sequence in self._uncounted:
            self._client_left(sequence)
        else:
            self._pacer.stop_waiting(sequence.key)
            self._large.end_turn(sequence.key)

    def _respond(self, sequence: OpenSequence) -> None:
        if not _may_respond(sequence):
            return
        if (log_probs := sequence.output.waiting_log_probs) > LARGE_LOG_PROBS:
            self._large.offer(sequence.key, log_probs)
        else:
            self._send_chunk(sequence)

    def _send_chunk(self, sequence: OpenSequence) -> bool:
        """Whether an ack is to come."""
        if not self._send([sequence]):
            return False
        self._accounting.sent([sequence])
        now = self._shared.clock()
        self._pacer.sent(sequence.key, now)
        self._acks.sent(sequence.ack_id, self, now)
        return True

    def _client_left(self, sequence: OpenSequence) -> None:
        if sequence in self._uncounted:
            self._count(sequence, "cancelled")
        for request in sequence.request.together or [sequence.request]:
            self.cancel(request)

    def _close(self, sequence: OpenSequence) -> None:
        self._pacer.leave_line(sequence.key)
        self._large.leave_line(sequence.key)
        self._acks.acknowledged(sequence.ack_id)
        super()._close(sequence)

    def _count(self, sequence: OpenSequence, outcome: str, error: RequestError | None = None) -> None:
        del self._by_ack_id[sequence.ack_id]
        self._acks.forget(sequence.ack_id)
        self._pacer.forget(sequence.key)
        self._large.end_turn(sequence.key)
        super()._count(sequence, outcome, error)


def _may_respond(sequence: OpenSequence) -> bool:
    output = sequence.output
    # LlamaIndex drops every response past max_tokens - 1, and one is kept for the end.
    has_room = output.responses < output.job.request.max_tokens - 2
    return bool(output.finish_reason) or (has_room and output.has_partial_response)
