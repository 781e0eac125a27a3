"""One sequence of a request, inside the executor."""

import pickle
from typing import Any

import torch

from .._version import NEW
from .result import RequestOutput, Response
from .sampling import entry, is_asked
from .setup import Setup


class Sequence:
    def __init__(self, output: RequestOutput, index: int, setup: Setup, streaming: bool, salt: Any) -> None:
        self.output, self.index, self.salt = output, index, salt
        self.params: Any = output._params
        self.prompt, self.tokens = output.prompt_token_ids, list(output.prompt_token_ids)
        self.computed = 0  # tokens whose keys and values exist
        self.cached_tokens = 0
        self.cache: Any = None
        self.context_rows: list[torch.Tensor] = []
        self.late_steps = 2  # that it still takes after an abort
        self.generator = torch.Generator().manual_seed((self.params.seed or 0) + index)
        self.processor = pickle.loads(pickle.dumps(self.params.logits_processor))  # workers are other processes
        self.done = False
        self._setup, self._streaming = setup, streaming
        self._max_tokens = min(self.params.max_tokens, setup.max_seq_len - len(self.prompt))
        self._pending = Response(index)

    @property
    def wants_context(self) -> bool:
        asked = self.params.return_context_logits or is_asked(self.params.prompt_logprobs)
        return asked and self.computed < len(self.prompt)

    def accept(self, token: int, logits: torch.Tensor) -> None:
        params, pending = self.params, self._pending
        self.tokens.append(token)
        is_end = token == params.end_id and not params.ignore_eos
        if not (is_end and self._setup.compiled):  # TensorRT does not count it into the sequence
            pending.ids.append(token)
            if is_asked(params.logprobs):
                pending.logprobs.append(entry(logits, params.logprobs, token if NEW or self._setup.compiled else None))
            if params.return_generation_logits:
                pending.logits.append(logits.clone())
        if is_end:
            pending.finish_reason = "stop"
        elif token in (params.stop_token_ids or ()) and not (NEW and params.ignore_eos):
            pending.finish_reason, pending.stop_id = "stop", token
        elif len(self.tokens) - len(self.prompt) >= self._max_tokens:
            pending.finish_reason = "length"

    def cancel(self) -> None:
        self._pending.finish_reason = "cancelled"

    def response(self, interval: int) -> Response | None:
        pending = self._pending
        self.done = pending.finish_reason is not None
        if not (self.done or (self._streaming and len(pending.ids) >= interval)):
            return None
        self._pending = Response(self.index)
        pending.cached_tokens = 0 if self._setup.compiled else self.cached_tokens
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
