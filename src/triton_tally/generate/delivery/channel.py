"""To a gateway. One frame has a row for each of its streams that has news: see `protocol/channel.py`.

Flow control has two windows, and tokens that wait for either join the next frame. Postprocessing's acks bound the
frames inside Triton. The gateway's receipts bound those beyond it, which Triton would queue without limit.
"""

from dataclasses import dataclass
from functools import partial

from msgspec import Raw, msgpack

from triton_tally.generate.delivery.base import Delivery, Shared
from triton_tally.generate.output_state import LARGE_LOG_PROBS
from triton_tally.generate.parts import PART_LOG_PROBS, Parts
from triton_tally.generate.requests import OpenRequest, OpenSequence, TritonResponder, try_fail, try_send
from triton_tally.protocol.acks import Ack, AckStatus
from triton_tally.protocol.channel import KEEP_ALIVE_SECONDS, SILENCE_SECONDS
from triton_tally.protocol.errors import RequestError, Unavailable
from triton_tally.protocol.messages import Chunk, Frame, OutputOptions

_WINDOW = 2
_LOG_PROBS_PER_ROW = 4  # so many cost the gateway as much as a row
_ROWS_PER_RECEIPT = 512  # a receipt costs Triton as much as a frame, so small frames share one
_FRAME_LOG_PROBS = 1 << 15  # beyond this, which takes a stall, sequences wait for the next frame
_BUFFERED_LOG_PROBS = 256  # an answer that is not streamed still goes in parts, so that no row is large
_IDLE_SILENCE_SECONDS = 5  # Triton does not shut down while a channel is open
_LONGEST_TICK_SECONDS = 0.5  # had this process been paused, the silence would prove nothing

_GONE = "the gateway has gone"


@dataclass(frozen=True, slots=True)
class RowResponder:
    """What it is sent goes out with the channel's next frame."""

    channel: "Channel"
    number: int  # the gateway's for the request

    def send(self, chunk: Chunk, *, final: bool) -> None:
        self.channel.rows.append((self.number, Raw(msgpack.encode(chunk))))

    def fail(self, error: RequestError) -> None:
        self.send(Chunk(OutputOptions(), "", error=error.tagged()), final=True)

    def is_cancelled(self) -> bool:
        return False


class Channel(Delivery):
    def __init__(self, shared: Shared, responder: TritonResponder) -> None:
        """`responder` is that of the ensemble request that opened it."""
        super().__init__(shared)
        self._responder = responder
        self.is_closed = False
        self.rows: list[tuple[int, Raw]] = []  # of the next frame
        self._line: dict[OpenSequence, None] = {}  # those with news, longest waiting first
        self._scored: set[OpenSequence] = set()  # those of the line that have prompt scores to send
        self._unacknowledged: dict[bytes, list[OpenSequence]] = {}  # frames, with the sequences that they finish
        self._receipts_due = 0
        self._load = 0.0  # in rows, since a frame last asked for a receipt
        self._ticked = self._asked = shared.clock()
        self._silence = 0.0
        self._must_send = True  # even with no rows. The first frame tells the gateway that the channel is open

    @property
    def unsent_log_probs(self) -> int:
        return sum(sequence.output.waiting_log_probs for sequence in self._scored)

    def offer(self, sequence: OpenSequence) -> None:
        output = sequence.output
        if sequence.request.bill.buffered and not output.finish_reason:  # noqa: SIM102
            if output.waiting_log_probs < _BUFFERED_LOG_PROBS:
                return
        self._line[sequence] = None
        if output.prompt_parts.tokens:
            self._scored.add(sequence)
        while self._line and not self._shared.paced:
            self._send_frame()

    def cancel(self, request: OpenRequest) -> None:
        for sequence in request.sequences:  # the gateway passes on nothing of a cancelled row
            sequence.output.token_parts = Parts()
        super().cancel(request)

    def send_due(self) -> None:
        while (self._line or self.rows or self._must_send) and not self.is_closed:
            if len(self._unacknowledged) >= _WINDOW or self._receipts_due >= _WINDOW:
                return
            self._send_frame()

    def renew(self, responder: TritonResponder) -> None:
        before, self._responder = self._responder, responder
        if error := try_send(before.send, Frame([]), final=True):
            try_fail(before, error)
            self.close(error)

    def take_receipt(self) -> None:
        self._receipts_due, self._silence = max(self._receipts_due - 1, 0), 0.0

    def tick(self, now: float) -> None:
        self._silence += min(now - self._ticked, _LONGEST_TICK_SECONDS)
        self._ticked = now
        self._must_send |= now - self._asked > KEEP_ALIVE_SECONDS
        if self._silence > (limit := SILENCE_SECONDS if self._open else _IDLE_SILENCE_SECONDS):
            self.close(Unavailable(f"the gateway read nothing of its channel for {limit} s"))

    def close(self, error: RequestError) -> None:
        """Its streams cost what was sent of them, and an answer that is not streamed costs nothing."""
        if not self.is_closed:
            self.is_closed = True
            while self._open:
                self.fail(next(iter(self._open.values())).request, error)
            self._shared.after_metrics.append(partial(self._send_last_frame, error))

    def take_ack(self, ack: Ack) -> None:
        if ack.status == AckStatus.CLIENT_LEFT:
            self.miss_ack(ack.ack_id)
            return
        if failed := {RowResponder(self, number) for number in ack.failed}:
            for sequence in (*self._open.values(), *self._uncounted):
                if sequence.request.responder in failed:
                    self._failed_in_postprocessing(sequence)
        for sequence in self._finished_by(ack.ack_id):
            self._count(sequence, sequence.output.finish_reason or "error")

    def miss_ack(self, ack_id: bytes, **_: bool) -> None:
        """Postprocessing passes a frame on only after it has sent the ack, so this one reached nobody."""
        self._lose(self._finished_by(ack_id), Unavailable(_GONE))

    def _finished_by(self, ack_id: bytes) -> list[OpenSequence]:
        self._acks.forget(ack_id)
        return [sequence for sequence in self._unacknowledged.pop(ack_id) if sequence in self._uncounted]

    def _lose(self, finished: list[OpenSequence], error: RequestError) -> None:
        for sequence in finished:
            self._count(sequence, "error", error)
        self.close(error)

    def _send_frame(self) -> None:
        sent = self._send(self._take_turns())
        if not (self.rows or self._must_send):
            return
        rows, self.rows, now = self.rows, [], self._shared.clock()
        finished = [sequence for sequence in sent if sequence.output.finish_reason]
        self._load += len(rows)
        wants_receipt = self._load >= _ROWS_PER_RECEIPT or now - self._asked > KEEP_ALIVE_SECONDS
        frame = Frame(rows, self._acks.new_ack_id(), bool(finished), wants_receipt)
        if error := try_send(self._responder.send, frame, final=False):
            self._lose(finished, error)
            return
        self._accounting.sent(sent)
        self._acks.sent(frame.ack_id, self, now)
        self._unacknowledged[frame.ack_id], self._must_send = finished, False
        if wants_receipt:
            self._receipts_due, self._load, self._asked = self._receipts_due + 1, 0, now

    def _take_turns(self) -> list[OpenSequence]:
        """The sequences whose chunks go into the next frame. One with many logprobs sends parts ahead of that."""
        turns, log_probs, of_prompts = [], 0, 0
        for sequence in list(self._line):
            output = sequence.output
            if log_probs > _FRAME_LOG_PROBS:
                break
            prompt_parts = len(output.prompt_parts.packed)
            if sequence not in self._line or (prompt_parts and of_prompts >= LARGE_LOG_PROBS):
                continue
            del self._line[sequence]
            if prompt_parts and (prompt_parts > 1 or output.token_parts.tokens):
                self._line[sequence] = None
                of_prompts += PART_LOG_PROBS
                self._send_part(sequence, output.take_prompt_part())
                continue
            while output.token_parts.tokens and log_probs <= _FRAME_LOG_PROBS and sequence.key in self._open:
                log_probs += PART_LOG_PROBS
                self._send_part(sequence, output.take_token_part())
            if sequence.key not in self._open:
                continue
            if output.token_parts.tokens:
                self._line[sequence] = None
            elif output.finish_reason or output.has_partial_response:
                turns.append(sequence)
                if prompt_parts:
                    of_prompts += output.waiting_log_probs
                else:
                    log_probs += output.waiting_log_probs
        self._scored = {sequence for sequence in self._scored if sequence in self._line}
        self._load += (log_probs + of_prompts) / _LOG_PROBS_PER_ROW
        return turns

    def _send_part(self, sequence: OpenSequence, part: Chunk) -> None:
        part.sequence_index = sequence.index
        self._transmit(sequence, part, final=False)

    def _send_last_frame(self, error: RequestError) -> None:
        if try_send(self._responder.send, Frame(self.rows, error=error.tagged()), final=True):
            try_fail(self._responder, error)

    def _close(self, sequence: OpenSequence) -> None:
        self._line.pop(sequence, None)
        self._scored.discard(sequence)
        super()._close(sequence)
