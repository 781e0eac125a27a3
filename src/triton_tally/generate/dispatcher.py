"""Takes jobs to the engine, and the engine's tokens to the clients."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

from triton_tally.engines import start_engine
from triton_tally.engines.base import Scores, Update
from triton_tally.errors import DeadlineExceeded, RequestError, Unavailable, as_request_error
from triton_tally.generate.admission import check_fits, check_room
from triton_tally.generate.beam import BeamRouter
from triton_tally.generate.generation import Generation
from triton_tally.generate.ledger import Ledger, Meters
from triton_tally.generate.loop import Loop
from triton_tally.generate.pacer import Pacer
from triton_tally.messages import Chunk, Job
from triton_tally.receipts import Mailbox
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
    generation: Generation
    responder: Responder
    ticket: bytes
    arrived: float
    heard: float  # when the client was last known to be there
    first_token: float | None = None


class Dispatcher:
    def __init__(
        self, directory: EngineDir, settings: Settings, meters: Meters, crashed: Callable[[BaseException], None]
    ) -> None:
        """`crashed` is called if the engine dies, after every open request has been failed."""
        self._manifest, self._settings = directory.manifest, settings
        self._vocabulary = directory.vocabulary()
        self._ledger, self._mailbox = Ledger(meters), Mailbox()
        self._keys = count()
        self._streams: dict[int, _Stream] = {}
        self._tickets: dict[bytes, _Stream] = {}
        self._unstarted: set[int] = set()
        self._last_words: list[Callable[[], None]] = []
        self._loop = Loop(self._mailbox.socket, self._settle, self._tick)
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
        responder.send(Chunk(job.view, json.dumps(facts), finish_reason="stop"))

    def _admit(self, job: Job, responder: Responder) -> None:
        try:
            check_room(len(self._streams), self._engine.batch_size, self._settings.max_queue_size)
            check_fits(job, self._manifest, self._settings)
            generation = Generation(job, self._vocabulary)
        except Exception as error:
            responder.fail(as_request_error(error))
            return
        key, now = next(self._keys), time.monotonic()
        stream = _Stream(key, generation, responder, self._mailbox.new_ticket(), now, now)
        self._streams[key] = self._tickets[stream.ticket] = stream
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
            generation = stream.generation
            try:
                if update.error:
                    raise update.error
                generation.accept(update)
            except Exception as error:
                self._fail(stream, error)
                continue
            if stream.first_token is None:
                self._unstarted.discard(stream.key)
                stream.first_token = time.monotonic() if generation.count else None
            if generation.finish_reason or not (generation.responses and self._settings.pacing):
                self._respond(stream)
            else:
                self._pacer.offer(stream.key)

    def _respond(self, stream: _Stream) -> None:
        """Send what the stream has, if it may."""
        generation = stream.generation
        if not (generation.finish_reason or generation.has_partial_response):
            return
        try:
            chunk = generation.take_chunk()
        except Exception as error:
            self._fail(stream, error)
            return
        self._ledger.responded(chunk, first=generation.responses == 1)
        if chunk.finish_reason:
            self._close(stream, chunk.finish_reason, partial(stream.responder.send, chunk))
        else:
            chunk.ticket = stream.ticket
            self._pacer.sent(stream.key, time.monotonic())
            stream.responder.send(chunk)

    def _fail(self, stream: _Stream, error: Exception) -> None:
        self._close(stream, "error", partial(stream.responder.fail, as_request_error(error)))

    def _fail_all(self, error: RequestError) -> None:
        for stream in list(self._streams.values()):
            self._fail(stream, error)
        self._say_last_words()

    def _cancel(self, stream: _Stream) -> None:
        stream.generation.cancel()
        self._respond(stream)

    def _close(self, stream: _Stream, outcome: str, last_word: Callable[[], None]) -> None:
        del self._streams[stream.key], self._tickets[stream.ticket]
        self._unstarted.discard(stream.key)
        self._pacer.forget(stream.key)
        self._router.abort(stream.key)
        self._ledger.ended(outcome, stream.arrived, stream.first_token, stream.generation.count)
        self._last_words.append(last_word)

    def _say_last_words(self) -> None:
        """The counters go first, so that a client that has its last response finds itself counted."""
        waiting = len(self._unstarted)
        self._ledger.publish(len(self._streams) - waiting, waiting, self._engine.cache_blocks_used() or 0)
        last_words, self._last_words = self._last_words, []
        for last_word in last_words:
            last_word()

    def _settle(self) -> None:
        for ticket, cancelled in self._mailbox.receipts():
            if stream := self._tickets.get(ticket):
                stream.heard = time.monotonic()
                self._pacer.acknowledged(stream.key, stream.heard)
                if cancelled:
                    self._cancel(stream)
        now = time.monotonic()
        while (key := self._pacer.next_turn(now)) is not None:
            self._respond(self._streams[key])
        if self._last_words:
            self._say_last_words()

    def _tick(self) -> None:
        if cause := self._engine.failure():
            error = RequestError(f"the engine failed: {cause}")
            self._fail_all(error)
            raise error
        now, deadline = time.monotonic(), self._settings.deadline_seconds
        for stream in list(self._streams.values()):
            if deadline and now - stream.arrived > deadline:
                self._fail(stream, DeadlineExceeded(f"the request ran past deadline_seconds, {deadline:g}"))
            elif now - stream.heard > _SILENCE_SECONDS:
                # A Triton that does pass cancellation on to this step may stop calling postprocessing.
                stream.heard = now
                if stream.responder.is_cancelled():
                    self._cancel(stream)
        self._say_last_words()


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
