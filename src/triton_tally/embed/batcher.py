"""The queue in front of an embedding model or a reranker. It merges waiting requests, and keeps their records."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from triton_tally.embed.text_model import TextModel
from triton_tally.embed.work import Reading, Work, characters
from triton_tally.preprocess.inputs import Values
from triton_tally.protocol.billing import Billing
from triton_tally.protocol.errors import RequestError
from triton_tally.protocol.limits import check_room
from triton_tally.protocol.model_names import aliases
from triton_tally.runtime.heap import trim_heap
from triton_tally.settings import Settings
from triton_tally.usage.prices import retrieval_prices
from triton_tally.usage.record import Record, new_record, outcome_of
from triton_tally.usage.recorder import Recorder
from triton_tally.usage.times import now_ms

_LARGE_CHARS = 50_000  # after such a request, the tokenizer's memory is worth giving back

Result = Work | Exception
"""The finished work, or what went wrong."""


@dataclass(eq=False)
class _Request:
    """It is admitted, and its record opened, once all its texts are counted and found to fit."""

    work: Work
    done: Callable[[Result], None]
    record: Record | None  # None: only count the tokens
    is_large: bool
    is_admitted: bool = False
    error: RequestError | None = None  # what the gateway has told its client in place of an answer


class Batcher:
    def __init__(
        self,
        model: TextModel,
        settings: Settings,
        public_name: str,
        recorder: Recorder,
        count_refusal: Callable[[Exception], None],
    ) -> None:
        self._model, self._queue_size = model, settings.max_queue_size
        self._public_name, self.prices = public_name, retrieval_prices(settings, model.served_as)
        self._recorder, self._count_refusal = recorder, count_refusal
        recorder.announce(aliases(public_name, model.served_as.name, public_name))
        self._queue: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._open: set[_Request] = set()
        threading.Thread(target=self._run, name=model.served_as.name, daemon=True).start()

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def submit(self, values: Values, billing: Billing, done: Callable[[Result], None]) -> None:
        """With `tokenize_only` the work is only counted."""
        work = self._model.prepare(values)
        request = _Request(work, done, None, sum(map(characters, work.rows)) > _LARGE_CHARS)
        check_room(self.open_requests + 1, 1, self._queue_size)
        if not values.get("tokenize_only"):
            prices = self._recorder.agreed_prices(billing) or self.prices
            request.record = new_record(billing, self._model.served_as.kind, self._public_name, "", prices)
        self._open.add(request)
        self._queue.put(request)

    def fail(self, request_id: str, error: RequestError) -> None:
        """End a request whose gateway has stopped waiting for it. It costs nothing."""
        for request in self._open.copy():
            if request.record and request.record.request_id == request_id:
                request.error = error

    def _run(self) -> None:
        """A large request goes back in line after each batch of its texts, so small ones are not held up."""
        while True:
            self._take_turn()

    def _take_turn(self) -> None:
        requests: list[_Request] = []
        fullness = 0.0
        while not requests or (fullness < 1 and not self._queue.empty()):
            requests.append(request := self._queue.get())
            fullness += request.work.fullness(request.work.next_batch())
        batches: dict[Reading, list[_Request]] = defaultdict(list)
        for request in requests:
            if request.error:
                self._answer(request, request.error)
            elif request.is_admitted:
                batches[request.work.reading].append(request)
            else:
                self._admit(request)
        for batch in batches.values():
            self._run_together(batch)

    def _admit(self, request: _Request) -> None:
        """Count the request's next texts, and admit it if they were its last."""
        try:
            self._model.count(request.work)
            if request.record and request.work.is_counted:
                self._recorder.open(request.record)
                request.is_admitted = True
        except Exception as error:
            self._answer(request, error)
        else:
            self._go_on(request)

    def _run_together(self, batch: list[_Request]) -> None:
        """If a batch fails, each request is tried alone, so that only the one at fault fails."""
        for request in batch:
            if request.record and request.record.queue_ms is None:
                request.record.queue_ms = now_ms() - request.record.time
        try:
            self._model.run([request.work for request in batch])
        except Exception as error:
            if len(batch) == 1:
                self._answer(batch[0], error)
            else:
                for request in batch:
                    self._run_together([request])
            return
        for request in batch:
            self._go_on(request)

    def _go_on(self, request: _Request) -> None:
        if request.work.is_done if request.record else request.work.is_counted:
            self._answer(request, request.error or request.work)
        else:
            self._queue.put(request)

    def _answer(self, request: _Request, result: Result) -> None:
        if request.record and request.is_admitted:
            result = self._recorded(request.record, result)
        elif isinstance(result, Exception):
            self._count_refusal(result)
        request.done(result)
        self._open.remove(request)
        if request.is_large:
            trim_heap()

    def _recorded(self, record: Record, result: Result) -> Result:
        """The result, once its tokens are on record. If they cannot be, the error."""
        if not isinstance(result, Exception):
            record.prompt_tokens = sum(result.counts)
            try:
                self._recorder.update(record)
            except RequestError as error:
                record.prompt_tokens, result = 0, error
        record.outcome = outcome_of(result) if isinstance(result, Exception) else "stop"
        record.total_ms = now_ms() - record.time
        self._recorder.end(record)
        return result
