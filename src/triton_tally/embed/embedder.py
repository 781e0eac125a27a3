"""Sentence embeddings, with waiting requests merged into one batch."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from triton_tally.builder.refusals import check_embeds
from triton_tally.protocol.billing import Billing
from triton_tally.protocol.errors import RequestError, TallyError, first_line, refuse
from triton_tally.protocol.limits import check_count, check_room
from triton_tally.settings import Settings
from triton_tally.usage.prices import embedding_prices
from triton_tally.usage.record import Record, new_record
from triton_tally.usage.recorder import Recorder
from triton_tally.usage.times import now_ms

_BATCH_TEXTS = 32

Result = tuple[np.ndarray, np.ndarray] | Exception
"""The vectors `[n, d]` and each text's token count `[n, 1]`, or what went wrong."""

_Batch = tuple[np.ndarray, list[int]]


@dataclass
class _Work:
    texts: list[str]
    done: Callable[[Result], None]
    record: Record | None  # None: only count the tokens
    vectors: list[np.ndarray] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)


class Embedder:
    def __init__(self, settings: Settings, public_name: str, recorder: Recorder) -> None:
        self._settings, name = settings, settings.embedding_model
        self._public_name, self._prices = public_name, embedding_prices(settings.embedding_price)
        self._recorder = recorder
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
        self._queue: queue.SimpleQueue[_Work] = queue.SimpleQueue()
        self._submitted = self._answered = 0  # each has one thread that writes it
        threading.Thread(target=self._run, name="embeddings", daemon=True).start()

    @property
    def open_requests(self) -> int:
        return self._submitted - self._answered

    def submit(self, texts: list[str], billing: Billing | None, done: Callable[[Result], None]) -> None:
        """Without `billing` the tokens are only counted, and the vectors have no dimensions."""
        settings = self._settings
        if not texts:
            raise refuse("input_text", "must have at least 1 entry", texts)
        check_count("input_text", len(texts), "entries", settings.max_embedding_inputs, "max_embedding_inputs")
        check_count("input_text", sum(map(len, texts)), "characters", settings.max_prompt_chars, "max_prompt_chars")
        check_room(self.open_requests + 1, 1, settings.max_queue_size)
        record = None if billing is None else new_record(billing, "embedding", self._public_name, "", self._prices)
        if record:
            self._recorder.open(record)
        self._submitted += 1
        self._queue.put(_Work(texts, done, record))

    def _run(self) -> None:
        """A large request goes back in line after each batch of its texts, so small ones are not held up."""
        while True:
            shares = [self._next_share()]
            while not self._queue.empty() and sum(len(texts) for _, texts in shares) < _BATCH_TEXTS:
                shares.append(self._next_share())
            self._work_on([share for share in shares if share[0].record], self._embed)
            self._work_on([share for share in shares if not share[0].record], self._count)

    def _work_on(self, shares: list[tuple[_Work, list[str]]], run: Callable[[list[str]], _Batch]) -> None:
        if not shares:
            return
        try:
            vectors, counts = run([text for _, texts in shares for text in texts])
        except Exception as error:
            for work, _ in shares:
                self._answer(work, error)
            return
        start = 0
        for work, texts in shares:
            work.vectors.append(vectors[start : start + len(texts)])
            work.counts += counts[start : start + len(texts)]
            start += len(texts)
            if len(work.counts) < len(work.texts):
                self._queue.put(work)
            else:
                self._answer(work, (np.concatenate(work.vectors), np.array(work.counts, np.int32)[:, None]))

    def _answer(self, work: _Work, result: Result) -> None:
        work.done(self._recorded(work.record, result) if work.record else result)
        self._answered += 1

    def _recorded(self, record: Record, result: Result) -> Result:
        """The result, once its tokens are on record. If they cannot be, the error."""
        if not isinstance(result, Exception):
            record.prompt_tokens = int(result[1].sum())
            try:
                self._recorder.update(record)
            except RequestError as error:
                record.prompt_tokens, result = 0, error
        record.outcome, record.total_ms = "error" if isinstance(result, Exception) else "stop", now_ms() - record.time
        self._recorder.end(record)
        return result

    def _next_share(self) -> tuple[_Work, list[str]]:
        work = self._queue.get()
        if work.record and not work.counts:
            work.record.queue_ms = now_ms() - work.record.time
        return work, work.texts[len(work.counts) :][:_BATCH_TEXTS]

    def _embed(self, texts: list[str]) -> _Batch:
        """The count comes from the mask that the model itself saw, after any prompt and truncation."""
        features = self._model.encode(texts, batch_size=_BATCH_TEXTS, output_value=None, show_progress_bar=False)
        vectors = np.stack([each["sentence_embedding"].float().numpy() for each in features])
        return vectors, [int(each["attention_mask"].sum()) for each in features]

    def _count(self, texts: list[str]) -> _Batch:
        """As `encode` would, with the model's default prompt in front of each text."""
        model = self._model
        prompt = model.prompts.get(model.default_prompt_name)
        if hasattr(model, "preprocess"):  # which replaces `tokenize` in newer sentence-transformers
            features = model.preprocess(texts, prompt=prompt)
        else:
            features = model.tokenize([(prompt or "") + text for text in texts])
        return np.empty((len(texts), 0), np.float32), features["attention_mask"].sum(1).tolist()
