"""Beam search on any engine, with the same result as transformers' `generate(num_beams=...)`.

Each step asks the engine for the likeliest next tokens of every beam. Its prefix cache keeps that cheap.
TensorRT-LLM's own search fits no request: it has logprobs for the first beam only, ends by other rules than
transformers', and on the PyTorch backend ties the whole server to one width.
"""

import math
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from triton_tally.engines.base import Engine
from triton_tally.protocol.engine import EngineRequest, Scores, Update
from triton_tally.protocol.errors import as_request_error, refuse


@dataclass(frozen=True, slots=True)
class _Beam:
    """A token and, through `parent`, all before it."""

    parent: "_Beam | None" = None
    token: int = -1
    log_prob: float = 0.0
    total: float = 0.0
    choices: Scores | None = None  # what the token was chosen from

    def path(self) -> list["_Beam"]:
        path, beam = [], self
        while beam.parent:
            path.append(beam)
            beam = beam.parent
        return path[::-1]


class BeamSearch:
    """One request's search, without any I/O."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        self._running = [_Beam()]
        self._finished: list[tuple[float, _Beam]] = []
        self._length = 0
        self._opening = Update(0)

    def next_requests(self) -> list[EngineRequest]:
        """One request for each running beam, and none once the search is over."""
        request = self._request
        return [
            EngineRequest(
                request.prompt + [step.token for step in beam.path()],
                max_tokens=1,
                resumes=self._length > 0,
                adapter=request.adapter,
                cache_salt=request.cache_salt,
                caller=request.caller,
                log_probs=True,
                log_prob_token_ids=request.log_prob_token_ids,
                prompt_log_probs=request.prompt_log_probs and not self._length,
                prompt_ranks=request.prompt_ranks and not self._length,
                # Enough that a full set of beams goes on even if every end id is among the best.
                top_log_probs=max(request.beam_width + len(request.end_ids), request.top_log_probs),
            )
            for beam in self._running
        ]

    def advance(self, answers: list[Update]) -> None:
        request, width = self._request, self._request.beam_width
        if not self._length:
            self._opening = answers[0]
        self._length += 1
        banned = request.end_ids if self._length <= request.min_tokens else ()
        candidates = [
            _Beam(beam, token, log_prob, beam.total + log_prob, answer.scores)
            for beam, answer in zip(self._running, answers, strict=True)
            if answer.scores
            for token, log_prob in zip(answer.scores.top_ids, answer.scores.top_log_probs, strict=True)
            if token not in banned
        ]
        candidates.sort(key=lambda beam: -beam.total)
        last = self._length == request.max_tokens
        ended = [beam for beam in candidates[:width] if last or beam.token in request.end_ids]
        self._finished += [(self._rank(beam), beam) for beam in ended]
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]
        self._running = [] if last else [b for b in candidates if b.token not in request.end_ids][:width]
        full = self._running and len(self._finished) == width
        if full and self._rank(self._running[0]) <= self._finished[-1][0]:
            self._running = []

    def result(self, key: int) -> Update:
        path, top = self._finished[0][1].path(), self._request.top_log_probs
        scores = Scores()
        for step in path:
            if step.choices:
                scores.extend(replace(step.choices.narrowed(top), log_probs=[step.log_prob]))
        prompt = self._opening.prompt_scores and self._opening.prompt_scores.narrowed(top)
        return Update(key, [step.token for step in path], scores, True, prompt, self._opening.cached_tokens)

    def _rank(self, beam: _Beam) -> float:
        """Orders as `total / length ** penalty` does, in logarithms so that no penalty overflows."""
        return self._request.length_penalty * math.log(self._length) - math.log(max(-beam.total, 1e-300))


class BeamRouter:
    """An engine that takes any `beam_width`. Its own requests to the engine have negative keys."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._keys = count(-1, -1)
        self._searches: dict[int, tuple[BeamSearch, dict[int, Update]]] = {}
        self._owners: dict[int, int] = {}

    def submit(self, key: int, request: EngineRequest) -> None:
        if (limit := self._engine.capabilities.max_beam_width) and request.beam_width > limit:
            raise refuse("beam_width", f"must be at most the {limit} that the engine was built for", request.beam_width)
        if request.beam_width == 1:
            self._engine.submit(key, request)
        else:
            self._ask(key, BeamSearch(request))

    def abort(self, key: int) -> None:
        _, answers = self._searches.pop(key, (None, [key]))
        for part in answers:
            self._owners.pop(part, None)
            self._engine.abort(part)

    def route(self, part: Update) -> Update | None:
        """What an update with a negative key means for the request that is searching."""
        key = self._owners.get(part.key)
        if key is None:
            return None
        if part.error:
            return Update(key, error=part.error)
        search, answers = self._searches[key]
        answer = answers[part.key]
        answer.finished = part.finished
        answer.scores = part.scores if part.ids else answer.scores
        answer.prompt_scores = part.prompt_scores or answer.prompt_scores
        answer.cached_tokens = part.cached_tokens or answer.cached_tokens
        if not all(answer.finished for answer in answers.values()):
            return Update(key)
        self.abort(key)
        try:
            search.advance(list(answers.values()))
            return Update(key) if self._ask(key, search) else search.result(key)
        except Exception as error:
            return Update(key, error=as_request_error(error))

    def _ask(self, key: int, search: BeamSearch) -> bool:
        parts = {next(self._keys): request for request in search.next_requests()}
        if parts:
            self._searches[key] = search, {part: Update(part) for part in parts}
        for part, request in parts.items():
            self._owners[part] = key
            self._engine.submit(part, request)
        return bool(parts)
