"""Where and when a request is preprocessed. Each size has a pool of its own, so small ones wait for no large one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from triton_tally.preprocess.inputs import check_size, label_of, read_inputs, size_of, within
from triton_tally.preprocess.preprocessor import Preprocessor, only_tokenizes
from triton_tally.preprocess.rows import Arrays, Envelope, count_rows, prepare_rows
from triton_tally.protocol.billing import read_billing
from triton_tally.protocol.channel import SMALL_REQUEST_BYTES
from triton_tally.protocol.engine import EngineRequest
from triton_tally.protocol.errors import Cancelled, DeadlineExceeded, Deferred, Overloaded
from triton_tally.protocol.messages import Cancel, Generate, Job, OutputOptions
from triton_tally.runtime.tasks import Deadline, Pool, Task
from triton_tally.settings import Settings

Done = Callable[[Job | Exception], None]

_DOCUMENT_BYTES = 256 << 10  # a longer text takes up to seconds to tokenize whole
_IMAGE_SPELLINGS = (b"image_url", b"\\u005", b"\\u006", b"\\u007")  # JSON may write any of its letters as an escape
_BODIES_PER_POOL = 8  # of `max_body_bytes`
_CANCELLED_INPUTS = (
    *("account", "request_id", "end_user", "gateway_grant", "request_group"),
    *("stream", "num_return_sequences", "late_errors_as_text"),
)


class Lanes:
    def __init__(
        self, preprocessor: Preprocessor, settings: Settings, count_refusal: Callable[[Exception], None]
    ) -> None:
        self._preprocessor, self._settings, self._count_refusal = preprocessor, settings, count_refusal
        self._deadline = Deadline(settings.deadline_seconds, DeadlineExceeded.after)
        capacity = _BODIES_PER_POOL * settings.max_body_bytes
        self._small = Pool("small", 3, capacity, Overloaded)
        self._large = Pool("large", 4, capacity, Overloaded)
        self._documents = Pool("documents", 3, capacity, Overloaded)
        self._images = Pool("images", 3, capacity, Overloaded)  # a small file can have many pixels, and a URL be slow
        self._pools = self._small, self._large, self._documents, self._images

    def submit(
        self,
        arrays: Arrays,
        parameters: Mapping[str, object],
        envelope: Envelope,
        done: Done,
        deadline: Deadline | None = None,
    ) -> None:
        """`done` is called once, from any thread. `deadline` takes the place of `deadline_seconds`."""
        work = partial(prepare_rows, arrays, envelope, lambda row: self._preprocessor.prepare(row, parameters))
        size, tokenizes = size_of(arrays), only_tokenizes(arrays)
        is_urgent = not tokenizes and ("cancel_group" in arrays or ("probe" in arrays and arrays["probe"].any()))
        if size > self._settings.max_body_bytes or (is_urgent and size <= SMALL_REQUEST_BYTES):
            self._answer_now(arrays, work, done)
            return
        group = label_of(arrays, "request_group") if count_rows(arrays) == 1 else ""  # each row may have its own
        task: Task[Job] = Task(label_of(arrays, "account"), size, group, deadline or self._deadline)
        task.add_done_callback(partial(self._ended, arrays, envelope, done))
        if self._preprocessor.sees_images and _may_have_images(arrays):
            self._images.submit(task, work)
        elif size <= SMALL_REQUEST_BYTES:
            self._small.submit(task, work)
        else:
            (self._documents if tokenizes and size > _DOCUMENT_BYTES else self._large).submit(task, work)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _answer_now(self, arrays: Arrays, work: Callable[[], Job], done: Done) -> None:
        try:
            check_size(arrays, self._settings.max_body_bytes)
            job = work()
        except Exception as error:
            self._answer(error, done)
        else:
            self._answer(job, done)

    def _ended(self, arrays: Arrays, envelope: Envelope, done: Done, task: Any) -> None:
        if task.cancelled():  # by `close`
            return
        outcome = task.outcome()
        if isinstance(outcome, Cancelled) and not only_tokenizes(arrays):
            try:
                outcome = prepare_rows(arrays, envelope, _cancelled_generation)
            except Exception as error:
                outcome = error
        self._answer(outcome, done)

    def _answer(self, outcome: Job | Exception, done: Done) -> None:
        if isinstance(outcome, Exception) and not isinstance(outcome, Cancelled | Deferred):
            self._count_refusal(outcome)
        elif isinstance(outcome, Cancel):
            for pool in self._pools:
                pool.cancel(outcome.group, Cancelled("the request was cancelled"))
        done(outcome)


def _may_have_images(arrays: Arrays) -> bool:
    chats = arrays["messages"].flat if "messages" in arrays else ()
    return any(spelling in chat for chat in chats for spelling in _IMAGE_SPELLINGS)


def _cancelled_generation(arrays: Arrays) -> Generate:
    """The engine step still answers it and ends its record, which frees what the gateway has reserved."""
    values = read_inputs({name: arrays[name] for name in _CANCELLED_INPUTS if name in arrays})
    stream = values.get("stream", False)
    return Generate(
        EngineRequest([0], 0),
        stream=stream,
        options=OutputOptions(late_errors_as_text=values.get("late_errors_as_text", False), deltas=stream),
        sequences=within(values, "num_return_sequences", 1) or 1,
        group=values["request_group"],
        billing=read_billing(values),
        is_cancelled=True,
    )
