"""A request inside the executor. Its attributes with the library's own names are what Tally's hook may read."""

from types import SimpleNamespace
from typing import Any

import torch

from .._version import NEW
from .messages import Response, Submission
from .sampling import entry, is_asked
from .setup import Setup, has_fault

BLOCK = 32


class Sequence:
    def __init__(self, submission: Submission, setup: Setup) -> None:
        self.py_request_id, self.params = submission.request_id, submission.params
        self.salt = None if has_fault("salt") else submission.salt
        processor = self.params.logits_processor
        self.py_logits_post_processors = [processor] if processor and not has_fault("processors") else None
        self.py_return_context_logits = self.params.return_context_logits or is_asked(self.params.prompt_logprobs)
        self.py_orig_prompt_len = len(submission.prompt)
        self.context_current_position, self.context_chunk_size, self.is_last_context_chunk = 0, 0, False

        self.tokens = list(submission.prompt)
        self.prompt_len = len(self.tokens)  # after a pause it has the generated tokens too
        self.max_tokens = min(self.params.max_tokens, setup.max_seq_len - len(self.tokens))
        self.unrecorded: tuple[int, torch.Tensor] | None = None  # a token that is still on the device, and its logits
        self.computed = 0  # tokens whose keys and values exist
        self.cache: Any = None
        self.adapter: Any = {}
        self.images = submission.images
        self.cached_tokens: int | None = None  # known once it has started
        self.context_rows: list[torch.Tensor] = []
        self.steps_left: int | None = None  # after an abort
        self.generator = torch.Generator().manual_seed(self.params.seed or 0)
        self._setup, self._streaming = setup, submission.streaming
        self._pending = Response(self.py_request_id)

    def get_tokens(self, beam: int) -> list[int]:
        return list(self.tokens)

    def get_num_tokens(self, beam: int) -> int:
        return len(self.tokens)

    def get_token(self, beam: int, pos: int) -> int:
        return self.tokens[pos]

    @property
    def text(self) -> list[int]:
        """The tokens as the device has them."""
        return [*self.tokens, self.unrecorded[0]] if self.unrecorded else self.tokens

    @property
    def done(self) -> bool:
        return bool(self._pending.finish_reason or self._pending.error)

    @property
    def needs_a_step(self) -> bool:
        return not self.done and len(self.text) - self.py_orig_prompt_len < self.max_tokens

    def pause(self, max_input_len: int) -> None:
        """Give up the cache. The tokens so far become the prompt, as far as a prompt may be so long."""
        self.record()
        del self.tokens[max_input_len:]
        self.prompt_len, self.computed, self.cache = len(self.tokens), 0, None

    def record(self) -> None:
        unrecorded, self.unrecorded = self.unrecorded, None
        if unrecorded is None or self.done:
            return
        (token, logits), params, pending = unrecorded, self.params, self._pending
        self.tokens.append(token)
        is_end = token == params.end_id and not params.ignore_eos
        if not (is_end and self._setup.compiled):  # TensorRT does not count it into the sequence
            pending.ids.append(token)
            if is_asked(params.logprobs):
                pending.logprobs.append(entry(logits, params.logprobs, token if NEW or self._setup.compiled else None))
        if is_end:
            pending.finish_reason = "stop"
        elif token in (params.stop_token_ids or ()) and not (NEW and params.ignore_eos):
            pending.finish_reason, pending.stop_id = "stop", token
        elif len(self.tokens) - self.py_orig_prompt_len >= self.max_tokens:
            pending.finish_reason = "length"

    def cancel(self) -> None:
        self._pending.finish_reason = self._pending.finish_reason or "cancelled"

    def fail(self, error: str) -> None:
        self._pending = Response(self.py_request_id, error=error)

    def response(self, interval: int) -> Response | None:
        pending = self._pending
        if not self.done:
            if not (self._streaming and len(pending.ids) >= interval):
                return None
            self._pending = Response(self.py_request_id)
        if not self._setup.compiled:
            pending.cached_tokens = self.cached_tokens or 0
        if self.params.return_perf_metrics:
            reused = SimpleNamespace(num_reused_blocks=(self.cached_tokens or 0) // BLOCK)
            pending.perf_metrics = SimpleNamespace(kv_cache_metrics=reused)
        if self.context_rows:
            self._add_context(pending, torch.cat(self.context_rows))
        return pending

    def _add_context(self, response: Response, rows: torch.Tensor) -> None:
        """Row i is about token i + 1. A cached prefix has no rows, and nothing says so."""
        if self.params.return_context_logits:
            response.context_logits = rows
        if is_asked(k := self.params.prompt_logprobs):
            pairs = zip(rows, self.tokens[1:], strict=False)
            response.prompt_logprobs = [entry(row, k, token if NEW else None) for row, token in pairs]
