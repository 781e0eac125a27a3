"""The engine interface: ids and sampling options in, scored tokens out, abort."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from triton_tally.errors import RequestError

LOG_PROB_FLOOR = -9999.0

Count = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class Guide(Struct, frozen=True):
    """What the generated text has to match. `text` is empty for `json`, which means any JSON object."""

    kind: Literal["json", "json_schema", "regex"]
    text: str = ""


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a token is picked. Each default is neutral, and preprocessing resets what has no effect.

    The order is: bias, repetition penalty (prompt and generated tokens), presence and frequency penalties
    (generated tokens only), masks (bad words, `min_tokens`, guide), temperature, top-k, top-p, min-p.
    """

    temperature: Annotated[float, Meta(ge=0)] = 0.0  # 0 is greedy
    top_k: Count = 0
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    seed: Count | None = None  # None: the client gave none, so the engine draws a fresh one
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    bad_words: tuple[tuple[int, ...], ...] = ()  # a word's last id is banned after its other ids
    guide: Guide | None = None


class EngineRequest(Struct, frozen=True, omit_defaults=True):
    """A validated request. The prompt is not empty, and with `max_tokens` it fits the context."""

    prompt: list[int]
    max_tokens: Count  # 0 only scores the prompt
    end_ids: tuple[int, ...] = ()  # empty under ignore_eos
    min_tokens: Count = 0  # the first so many tokens are never end ids
    sampling: Sampling = Sampling()
    log_probs: bool = False
    prompt_log_probs: bool = False
    top_log_probs: Count = 0  # alternatives per scored token, generated or of the prompt
    beam_width: Annotated[int, Meta(ge=1)] = 1  # always 1 for an engine: see generate/beam.py
    length_penalty: float = 1.0
    # A later step of a beam search. Only such a request may reuse part of a cache block: were `cached_tokens`
    # exact to the token for others, a client could guess another's prompt one token at a time.
    resumes: bool = False


class Scores(Struct, array_like=True, gc=False):
    """The model's own logprobs for a run of tokens: before temperature, penalties, bias and masks.

    The `top_` lists are flat, `top_log_probs` entries for each token, best first. All hold Python numbers.
    """

    log_probs: list[float] = []
    top_ids: list[int] = []
    top_log_probs: list[float] = []


class Update(Struct, gc=False):
    """What one request gained since its last update. An update with nothing in it says that it started."""

    key: int
    ids: Sequence[int] = ()  # the end id included
    scores: Scores | None = None  # of `ids`, if the request asked
    finished: bool = False  # an end id or `max_tokens` was reached
    prompt_scores: Scores | None = None  # entry i scores prompt id i+1; comes no later than the first id
    cached_tokens: int | None = None  # comes no later than the first id
    error: RequestError | None = None  # ends the request


Sink = Callable[[list[Update]], None]
"""Takes a step's updates. It is quick, never raises, and may be called from any thread."""


class Engine(ABC):
    """Runs many requests at once and reports them to the sink that it was constructed with.

    The constructor is `(directory: EngineDir, settings: Settings, sink: Sink)`; it returns when the engine
    can serve, or raises the cause. Each request ends in one update with `finished` or `error`, unless it
    was aborted. `submit` and `abort` come from one thread that also feeds every stream, so they never block.
    """

    batch_size: int
    """How many requests generate at once. The others wait inside the engine."""
    runs_on_cpu = False
    """Whether the time that Triton spends on responses is time taken from the engine."""
    max_beam_width: int | None = None
    """A limit that the engine was built with. The search itself runs above this interface."""

    @abstractmethod
    def submit(self, key: int, request: EngineRequest) -> None:
        """Start a request. One that cannot be honoured raises `InvalidRequest`, or ends in it."""

    @abstractmethod
    def abort(self, key: int) -> None:
        """Free a request, if it is still there. Updates that still arrive for it are ignored."""

    @abstractmethod
    def close(self) -> None:
        """Drop every request and stop every thread and worker."""

    def cache_blocks_used(self) -> int | None:
        """KV cache blocks that requests hold, if the engine can tell."""
        return None

    def failure(self) -> str | None:
        """Why the engine can serve no more, once that is so."""
        return None
