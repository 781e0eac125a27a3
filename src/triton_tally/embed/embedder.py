"""Sentence embeddings, with waiting requests merged into one batch."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from triton_tally.builder.refusals import check_embeds
from triton_tally.preprocess.inputs import Values
from triton_tally.protocol.billing import Billing
from triton_tally.protocol.errors import RequestError, refuse
from triton_tally.protocol.limits import check_count, check_room, too_many_tokens
from triton_tally.runtime.errors import TallyError, first_line
from triton_tally.settings import Settings
from triton_tally.usage.prices import embedding_prices
from triton_tally.usage.record import Record, new_record, outcome_of
from triton_tally.usage.recorder import Recorder
from triton_tally.usage.times import now_ms

_BATCH_TEXTS = 32
_UNCUT = 1 << 30  # tokens

Result = tuple[np.ndarray, np.ndarray] | Exception
"""The vectors `[n, d]` and each text's token count `[n, 1]`, or what went wrong."""


@dataclass(eq=False)
class _Work:
    """A request is admitted, and its record opened, once all its texts are counted and found to fit."""

    texts: list[str]
    cut_at: int | None  # None: a text that is too long is refused
    done: Callable[[Result], None]
    record: Record | None  # None: only count the tokens
    is_admitted: bool = False
    error: RequestError | None = None  # what the gateway has told its client in place of an answer
    counts: list[int] = field(default_factory=list)
    vectors: list[np.ndarray] = field(default_factory=list)

    @property
    def next_texts(self) -> list[str]:
        start = len(self.vectors if self.is_admitted else self.counts)
        return self.texts[start : start + _BATCH_TEXTS]


class Embedder:
    def __init__(
        self, settings: Settings, public_name: str, recorder: Recorder, count_refusal: Callable[[Exception], None]
    ) -> None:
        self._settings, name = settings, settings.embedding_model
        self._public_name, self._prices = public_name, embedding_prices(settings.embedding_price)
        self._recorder, self._count_refusal = recorder, count_refusal
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError:
            raise TallyError("--embedding-model needs the package sentence-transformers: install it.") from None
        try:
            # On the CPU, because a TensorRT-LLM engine takes nearly all of a GPU's memory.
            self._model = SentenceTransformer(name, device="cpu", trust_remote_code=settings.trust_remote_code)
        except Exception as error:
            raise TallyError(f"Cannot load the embedding model {name}: {first_line(error)}") from None
        check_embeds(name)
        # A length in `processing_kwargs` would win over `max_seq_length`, which is set for each batch below.
        fixed_length = getattr(self._model[0], "processing_kwargs", {}).get("text", {}).pop("max_length", None)
        self._context: int = fixed_length or self._model.max_seq_length or _UNCUT
        self._dimensions = len(self._vectors(["a"], self._context)[0])
        (self._shortest,) = self._counts(["a"], self._context)  # with the special tokens, and any default prompt
        self._queue: queue.SimpleQueue[_Work] = queue.SimpleQueue()
        self._open: set[_Work] = set()
        threading.Thread(target=self._run, name="embeddings", daemon=True).start()

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def submit(self, values: Values, billing: Billing, done: Callable[[Result], None]) -> None:
        """With `tokenize_only` the result has no vectors."""
        settings, texts = self._settings, values.get("input_text", [])
        if not texts:
            raise refuse("input_text", "must have at least 1 entry", texts)
        check_count("input_text", len(texts), "entries", settings.max_embedding_inputs, "max_embedding_inputs")
        check_count("input_text", sum(map(len, texts)), "characters", settings.max_prompt_chars, "max_prompt_chars")
        if values.get("dimensions", self._dimensions) != self._dimensions:
            raise refuse("dimensions", f"must be this model's {self._dimensions}", values["dimensions"])
        work = _Work(texts, self._cut_at(values), done, None)
        check_room(self.open_requests + 1, 1, settings.max_queue_size)
        if not values.get("tokenize_only"):
            work.record = new_record(billing, "embedding", self._public_name, "", self._prices)
        self._open.add(work)
        self._queue.put(work)

    def fail(self, request_id: str, error: RequestError) -> None:
        """End a request whose gateway has stopped waiting for it. It costs nothing."""
        for work in self._open.copy():
            if work.record and work.record.request_id == request_id:
                work.error = error

    def _cut_at(self, values: Values) -> int | None:
        tokens = values.get("truncate_prompt_tokens")
        if tokens is None or tokens == -1:
            return self._context if tokens or values.get("truncate") else None
        if not self._shortest <= tokens <= self._context:
            raise refuse("truncate_prompt_tokens", f"must be -1 or from {self._shortest} to {self._context}", tokens)
        return tokens

    def _run(self) -> None:
        """A large request goes back in line after each batch of its texts, so small ones are not held up."""
        while True:
            works = [self._queue.get()]
            while not self._queue.empty() and sum(len(work.next_texts) for work in works) < _BATCH_TEXTS:
                works.append(self._queue.get())
            batches: dict[int, list[_Work]] = defaultdict(list)
            for work in works:
                if work.error:
                    self._answer(work, work.error)
                elif work.is_admitted:
                    batches[work.cut_at or self._context].append(work)
                else:
                    self._admit(work)
            for cut_at, batch in batches.items():
                self._embed(batch, cut_at)

    def _admit(self, work: _Work) -> None:
        """Count the request's next texts, and admit it if they were its last."""
        try:
            for count in self._counts(work.next_texts, work.cut_at or self._context + 1):
                if count > self._context:
                    raise self._too_long(work.texts, len(work.counts))
                work.counts.append(count)
            if work.record and not work.next_texts:
                self._recorder.open(work.record)
                work.is_admitted = True
        except Exception as error:
            self._answer(work, error)
        else:
            self._go_on(work)

    def _too_long(self, texts: list[str], index: int) -> RequestError:
        (count,) = self._counts([texts[index]], _UNCUT)
        why = f"the model's context, which the text at index {index} exceeds: shorten it, or set truncate"
        return too_many_tokens("input_text", count, self._context, why)

    def _embed(self, batch: list[_Work], cut_at: int) -> None:
        """If a batch fails, each request is tried alone, so that only the one at fault fails."""
        for work in batch:
            if work.record and work.record.queue_ms is None:
                work.record.queue_ms = now_ms() - work.record.time
        try:
            vectors = iter(self._vectors([text for work in batch for text in work.next_texts], cut_at))
        except Exception as error:
            if len(batch) == 1:
                self._answer(batch[0], error)
            else:
                for work in batch:
                    self._embed([work], cut_at)
            return
        for work in batch:
            work.vectors += [next(vectors) for _ in work.next_texts]
            self._go_on(work)

    def _go_on(self, work: _Work) -> None:
        if work.next_texts:
            self._queue.put(work)
        else:
            self._answer(work, work.error or (np.array(work.vectors), np.array(work.counts, np.int32)[:, None]))

    def _answer(self, work: _Work, result: Result) -> None:
        if work.record and work.is_admitted:
            result = self._recorded(work.record, result)
        elif isinstance(result, Exception):
            self._count_refusal(result)
        work.done(result)
        self._open.remove(work)

    def _recorded(self, record: Record, result: Result) -> Result:
        """The result, once its tokens are on record. If they cannot be, the error."""
        if not isinstance(result, Exception):
            record.prompt_tokens = int(result[1].sum())
            try:
                self._recorder.update(record)
            except RequestError as error:
                record.prompt_tokens, result = 0, error
        record.outcome = outcome_of(result) if isinstance(result, Exception) else "stop"
        record.total_ms = now_ms() - record.time
        self._recorder.end(record)
        return result

    def _vectors(self, texts: list[str], cut_at: int) -> np.ndarray:
        self._model.max_seq_length = cut_at
        features = self._model.encode(texts, batch_size=_BATCH_TEXTS, output_value=None, show_progress_bar=False)
        return np.stack([each["sentence_embedding"].float().numpy() for each in features])

    def _counts(self, texts: list[str], cut_at: int) -> list[int]:
        """As `encode` would read them, with the model's default prompt in front of each text."""
        model = self._model
        model.max_seq_length, prompt = cut_at, model.prompts.get(model.default_prompt_name)
        if hasattr(model, "preprocess"):  # which replaces `tokenize` in newer sentence-transformers
            features = model.preprocess(texts, prompt=prompt)
        else:
            features = model.tokenize([(prompt or "") + text for text in texts])
        return features["attention_mask"].sum(1).tolist()
