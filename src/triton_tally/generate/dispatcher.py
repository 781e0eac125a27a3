"""Takes jobs to the engine, and the engine's tokens to `Delivery`. It has no thread and does no I/O of its own."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

from triton_tally.engines.base import Engine
from triton_tally.generate.accounting import Accounting
from triton_tally.generate.ack_tracker import SendFence
from triton_tally.generate.admission import Admission
from triton_tally.generate.beam import BeamRouter
from triton_tally.generate.delivery import AckSource, Delivery
from triton_tally.generate.fair_queue import FairQueue, decrement
from triton_tally.generate.metrics import Meters, MetricsBuffer
from triton_tally.generate.output_state import OutputState
from triton_tally.generate.pacer import Pacer, token_by_token
from triton_tally.generate.requests import Groups, OpenRequest, OpenSequence, Responder, sequence_job, try_send
from triton_tally.protocol.billing import gateway_error
from triton_tally.protocol.engine import Update
from triton_tally.protocol.errors import DeadlineExceeded, RequestError, Unavailable, as_request_error
from triton_tally.protocol.messages import Cancel, Chunk, Generate, Job, OutputOptions, Probe, Times, Tokenize
from triton_tally.protocol.model_names import ModelNames
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir
from triton_tally.usage.prices import stored_prices
from triton_tally.usage.recorder import Recorder

_SILENCE_SECONDS = 0.5


class Dispatcher:
    def __init__(
        self,
        names: ModelNames,
        directory: EngineDir,
        settings: Settings,
        engine: Engine,
        acks: AckSource,
        send_fence: SendFence,
        meters: Meters,
        recorder: Recorder,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._engine, self._acks, self._clock = settings, engine, acks, clock
        self._vocabulary = directory.vocabulary()
        batch_size = engine.capabilities.batch_size
        self._admission = Admission(names, directory.manifest, settings, batch_size, recorder)
        self._router, self._queue, self._groups = BeamRouter(engine), FairQueue(batch_size), Groups()
        self._metrics = MetricsBuffer(meters)
        model = settings.served_model_name or directory.manifest.model
        prices = stored_prices(settings.prices)
        self._accounting = Accounting(recorder, self._metrics, model, prices, self._groups, clock)
        pacer = Pacer(rests=engine.capabilities.runs_on_cpu) if settings.pacing else None
        self._delivery = Delivery(acks, send_fence, self._metrics, self._accounting, pacer, self._closed, clock)
        self._sequences = self._delivery.open
        self._unstarted: set[int] = set()
        self._by_account: Counter[str] = Counter()  # open sequences
        self._numbers = count()

    def submit(self, job: Job, responder: Responder) -> None:
        try:
            match job:
                case Generate():
                    self._admit(job, responder)
                case Probe():
                    responder.send(_reply(self._admission.describe(len(self._sequences))), final=True)
                case Cancel(group, billing):
                    self._cancel(group, gateway_error(billing))
                    responder.send(_reply(""), final=True)
                case Tokenize(answer):
                    responder.send(answer, final=True)
        except Exception as error:
            self.refuse(responder, error)

    def refuse(self, responder: Responder, error: Exception) -> None:
        self._delivery.refuse(responder, as_request_error(error))

    def take(self, updates: Iterable[Update]) -> None:
        """The only loop over a step's tokens."""
        now = self._clock()
        for update in updates if self._settings.pacing else token_by_token(updates):
            if update.key < 0:
                update = self._router.route(update) or update
            sequence = self._sequences.get(update.key)
            if sequence is None or sequence.output.finish_reason:
                continue
            try:
                if update.error:
                    raise update.error
                sequence.output.accept(update)
            except Exception as error:
                self._delivery.fail(sequence.request, error)
                continue
            if update.ids:
                sequence.times.last_token = now
            if sequence.times.first_token is None:
                self._note_start(sequence, update, now)
            if sequence.output.finish_reason:
                self._release(sequence)
            self._delivery.offer(sequence)

    def advance(self) -> None:
        """Do all that has become due. Call it after `submit`, `refuse` and `take`, and when an ack has arrived."""
        self._delivery.send_due()
        while sequence := self._queue.pop(self._delivery.unsent_log_probs):
            self._start(sequence)
        while self._delivery.waits_for_metrics:
            self._publish_metrics()

    def tick(self) -> None:
        """Call it several times a second. It raises if the engine has died, after failing every request."""
        if cause := self._engine.failure():
            error = Unavailable(f"the engine failed: {cause}")
            self.fail_all(error)
            raise error
        now, deadline = self._clock(), self._settings.deadline_seconds
        for request in self._open_requests():
            if deadline and now - request.arrived > deadline:
                self._delivery.fail(request, DeadlineExceeded.after(deadline))
            elif now - request.last_ack > _SILENCE_SECONDS:
                # Triton passes a cancellation on to this step only where it is called directly, not in an ensemble.
                request.last_ack = now
                with suppress(Exception):  # asking takes shared memory, and the next tick can ask again
                    if request.responder.is_cancelled():
                        self._delivery.cancel(request)
        self._accounting.tick()
        self._publish_metrics()
        self.advance()

    def fail_all(self, error: RequestError) -> None:
        for request in self._open_requests():
            self._delivery.fail(request, error)
        self._publish_metrics()

    def _cancel(self, group: str, error: RequestError | None) -> None:
        for request in self._groups.cancel(group, self._clock(), error):
            if error:
                self._delivery.fail(request, error)
            else:
                self._delivery.cancel(request)
        self._accounting.tick()
        self._publish_metrics()

    def _admit(self, job: Generate, responder: Responder) -> None:
        self._admission.check(job, len(self._sequences), self._by_account[job.billing.account])
        now = self._clock()
        request = OpenRequest(responder, *self._accounting.admit(job), job.group, job.billing.account, now, now)
        request.caller = self._groups.join(request, next(self._numbers))
        for index in range(job.sequences):
            output = OutputState(sequence_job(job, index, request.caller), self._vocabulary)
            shown_index = index if job.sequences > 1 else None
            sequence = OpenSequence(
                next(self._numbers), request, shown_index, output, self._acks.new_ack_id(), Times(now)
            )
            request.sequences.append(sequence)
            self._sequences[sequence.key] = sequence
            self._unstarted.add(sequence.key)
            self._by_account[request.account] += 1
        # The other sequences follow when the first has computed the prompt, so that they find it in the cache.
        self._queue.add(request.sequences[0])
        notice = Chunk(job.options, "", len(job.request.prompt))
        if self._groups.cancellation(job.group, now):
            self._delivery.cancel(request)
        elif job.notify_admission and (error := try_send(responder, notice, final=False)):
            self._delivery.fail(request, error)

    def _start(self, sequence: OpenSequence) -> None:
        request = sequence.output.job.request
        try:
            if request.max_tokens or request.prompt_log_probs:
                self._router.submit(sequence.key, request)
            else:
                self.take([Update(sequence.key, finished=True)])
        except Exception as error:
            self._delivery.fail(sequence.request, error)

    def _note_start(self, sequence: OpenSequence, update: Update, now: float) -> None:
        """For each update up to the one that ends the prefill."""
        if sequence.key in self._unstarted:
            self._unstarted.remove(sequence.key)
            sequence.times.first_scheduled = now
            self._metrics.started(now - sequence.times.arrival)
        sequence.times.first_token = sequence.times.last_token
        self._accounting.prefilling(sequence, update)
        if sequence.output.count or sequence.output.finish_reason:
            self._queue.prompt_done(sequence)
            if sequence.index == 0:
                self._queue.add_first(sequence.request.sequences[1:])

    def _release(self, sequence: OpenSequence) -> None:
        self._queue.remove(sequence)
        self._router.abort(sequence.key)

    def _closed(self, sequence: OpenSequence) -> None:
        self._release(sequence)
        self._unstarted.discard(sequence.key)
        decrement(self._by_account, sequence.request.account)
        if not sequence.request.sequences:
            self._groups.leave(sequence.request)

    def _open_requests(self) -> list[OpenRequest]:
        return list(dict.fromkeys(sequence.request for sequence in self._sequences.values()))

    def _publish_metrics(self) -> None:
        waiting = len(self._unstarted)
        self._metrics.speculated(*self._engine.draft_tokens())
        self._metrics.publish(len(self._sequences) - waiting, waiting, self._engine.cache_blocks_used())
        self._delivery.metrics_published()


def _reply(text: str) -> Chunk:
    return Chunk(OutputOptions(), text, finish_reason="stop")
