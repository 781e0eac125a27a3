"""Takes jobs to the engine, and the engine's tokens to the clients."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

from triton_tally.engines.registry import start_engine
from triton_tally.generate.admission import check_fits, check_room
from triton_tally.generate.beam import BeamRouter
from triton_tally.generate.loop import Loop
from triton_tally.generate.metrics import Meters, MetricsBuffer
from triton_tally.generate.output_state import OutputState
from triton_tally.generate.pacer import Pacer
from triton_tally.protocol.acks import AckReceiver
from triton_tally.protocol.engine import Scores, Update
from triton_tally.protocol.errors import DeadlineExceeded, RequestError, Unavailable, as_request_error
from triton_tally.protocol.messages import Chunk, Job
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

_SILENCE_SECONDS = 0.5


class Responder(Protocol):
    """The way back to one request's client. A chunk with a `finish_reason`, or a failure, closes it."""

    def send(self, chunk: Chunk) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def is_cancelled(self) -> bool: ...


@dataclass(slots=True)
class _Stream:
    key: int
    output: OutputState
    responder: Responder
    ack_id: bytes
    arrived: float
    last_ack: float  # when the client was last known to be there
    first_token: float | None = None


class Dispatcher:
    def __init__(
        self, directory: EngineDir, settings: Settings, meters: Meters, crashed: Callable[[BaseException], None]
    ) -> None:
        """`crashed` is called if the engine dies, after every open request has been failed."""
        self._manifest, self._settings = directory.manifest, settings
        self._vocabulary = directory.vocabulary()
        self._metrics, self._acks = MetricsBuffer(meters), AckReceiver()
        self._keys = count()
        self._streams: dict[int, _Stream] = {}
        self._by_ack_id: dict[bytes, _Stream] = {}
        self._unstarted: set[int] = set()
        self._final_responses: list[Callable[[], None]] = []
        self._loop = Loop(self._acks.socket, self._send_due, self._tick)
        self._engine = start_engine(directory, settings, lambda got: self._loop.post(partial(self._take, got)))
        self._router, self._pacer = BeamRouter(self._engine), Pacer(rests=self._engine.runs_on_cpu)
        self._loop.start(crashed)

    def submit(self, job: Job, responder: Responder) -> None:
        self._loop.post(partial(self._describe if job.probe else self._admit, job, responder))

    def close(self) -> None:
        self._loop.post(partial(self._fail_all, Unavailable("the server is shutting down")))
        self._loop.stop()
        self._engine.close()

    def _describe(self, job: Job, responder: Responder) -> None:
        facts = {name: getattr(self._manifest, name) for name in ("model", "engine", "precision", "context_length")}
        facts["open_requests"] = len(self._streams)
        responder.send(Chunk(job.options, json.dumps(facts), finish_reason="stop"))

    def _admit(self, job: Job, responder: Responder) -> None:
        try:
            check_room(len(self._streams), self._engine.batch_size, self._settings.max_queue_size)
            check_fits(job, self._manifest, self._settings)
            output = OutputState(job, self._vocabulary)
        except Exception as error:
            responder.fail(as_request_error(error))
            return
        key, now = next(self._keys), time.monotonic()
        stream = _Stream(key, output, responder, self._acks.new_ack_id(), now, now)
        self._streams[key] = self._by_ack_id[stream.ack_id] = stream
        self._unstarted.add(key)
        try:
            if job.request.max_tokens or job.request.prompt_log_probs:
                self._router.submit(key, job.request)
            else:
                self._take([Update(key, finished=True)])
        except Exception as error:
            self._fail(stream, error)

    def _take(self, updates: Iterable[Update]) -> None:
        """The only loop over a step's tokens."""
        for update in updates if self._settings.pacing else _token_by_token(updates):
            if update.key < 0:
                update = self._router.route(update) or update
            if (stream := self._streams.get(update.key)) is None:
                continue
            output = stream.output
            try:
                if update.error:
                    raise update.error
                output.accept(update)
            except Exception as error:
                self._fail(stream, error)
                continue
            if stream.first_token is None:
                self._unstarted.discard(stream.key)
                stream.first_token = time.monotonic() if output.count else None
            if output.finish_reason or not (output.responses and self._settings.pacing):
                self._respond(stream)
            else:
                self._pacer.offer(stream.key)

    def _respond(self, stream: _Stream) -> None:
        """Send what the stream has, if it may."""
        output = stream.output
        if not (output.finish_reason or output.has_partial_response):
            return
        try:
            chunk = output.take_chunk()
        except Exception as error:
            self._fail(stream, error)
            return
        self._metrics.responded(chunk, first=output.responses == 1)
        if chunk.finish_reason:
            self._close(stream, chunk.finish_reason, partial(stream.responder.send, chunk))
        else:
            chunk.ack_id = stream.ack_id
            self._pacer.sent(stream.key, time.monotonic())
            stream.responder.send(chunk)

    def _fail(self, stream: _Stream, error: Exception) -> None:
        self._close(stream, "error", partial(stream.responder.fail, as_request_error(error)))

    def _fail_all(self, error: RequestError) -> None:
        for stream in list(self._streams.values()):
            self._fail(stream, error)
        self._send_final_responses()

    def _cancel(self, stream: _Stream) -> None:
        stream.output.cancel()
        self._respond(stream)

    def _close(self, stream: _Stream, outcome: str, final_response: Callable[[], None]) -> None:
        del self._streams[stream.key], self._by_ack_id[stream.ack_id]
        self._unstarted.discard(stream.key)
        self._pacer.forget(stream.key)
        self._router.abort(stream.key)
        self._metrics.ended(outcome, stream.arrived, stream.first_token, stream.output.count)
        self._final_responses.append(final_response)

    def _send_final_responses(self) -> None:
        """The counters go first, so that a client that has its last response finds itself counted."""
        waiting = len(self._unstarted)
        self._metrics.publish(len(self._streams) - waiting, waiting, self._engine.cache_blocks_used() or 0)
        final_responses, self._final_responses = self._final_responses, []
        for final_response in final_responses:
            final_response()

    def _send_due(self) -> None:
        for ack_id, cancelled in self._acks.acks():
            if stream := self._by_ack_id.get(ack_id):
                stream.last_ack = time.monotonic()
                self._pacer.acknowledged(stream.key, stream.last_ack)
                if cancelled:
                    self._cancel(stream)
        now = time.monotonic()
        while (key := self._pacer.next_turn(now)) is not None:
            self._respond(self._streams[key])
        if self._final_responses:
            self._send_final_responses()

    def _tick(self) -> None:
        if cause := self._engine.failure():
            error = RequestError(f"the engine failed: {cause}")
            self._fail_all(error)
            raise error
        now, deadline = time.monotonic(), self._settings.deadline_seconds
        for stream in list(self._streams.values()):
            if deadline and now - stream.arrived > deadline:
                self._fail(stream, DeadlineExceeded(f"the request ran past deadline_seconds, {deadline:g}"))
            elif now - stream.last_ack > _SILENCE_SECONDS:
                # A Triton that does pass cancellation on to this step may stop calling postprocessing.
                stream.last_ack = now
                if stream.responder.is_cancelled():
                    self._cancel(stream)
        self._send_final_responses()


def _token_by_token(updates: Iterable[Update]) -> Iterator[Update]:
    for update in updates:
        ids, scores = update.ids, update.scores
        if len(ids) < 2 or update.key < 0 or update.finished:
            yield update
            continue
        yield Update(update.key, (), None, False, update.prompt_scores, update.cached_tokens)
        for i, token in enumerate(ids):
            yield Update(update.key, [token], scores and _one(scores, i))


def _one(scores: Scores, i: int) -> Scores:
    top = len(scores.top_ids) // len(scores.log_probs)
    row = slice(i * top, (i + 1) * top)
    return Scores(scores.log_probs[i : i + 1], scores.top_ids[row], scores.top_log_probs[row])
