"""In-flight batching on a thread, over a real model."""

import inspect
import os
import threading
import time
from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .result import RequestOutput, Response
from .sampling import sample
from .sequence import Sequence
from .setup import Setup

_BLOCK = 32
_PADDING = 16  # ids beyond the vocabulary, in the logits that a TensorRT engine shows


@cache
def _model(weights: str, dtype: str) -> Any:
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(weights, dtype=getattr(torch, dtype)).eval()


class Executor:
    def __init__(self, setup: Setup, args: Any) -> None:
        self._setup, self._args = setup, args
        self._model = _model(setup.weights, setup.dtype)
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # in transformers 5
        self._cache_name = "cache" if renamed else "past_key_values"
        self._generator = torch.Generator().manual_seed(42)  # the PyTorch backend has one for all requests
        self._blocks: set[tuple[Any, ...]] = set()
        self._changed = threading.Condition()
        self.sequences: list[Sequence] = []
        self.largest_batch = 0
        self.step_seconds = 0.0  # for tests that have to catch a request in flight
        self.alive = True
        self._thread = threading.Thread(target=self._run, name="standin", daemon=True)
        self._thread.start()

    def submit(self, prompt: list[int], params: Any, streaming: bool, salt: str | None) -> RequestOutput:
        output = RequestOutput(prompt, params)
        if error := self._refusal(prompt, params):
            output._put(Response(error=error, final=True))
        elif params.use_beam_search:
            self._search(output)
        else:
            with self._changed:
                self.sequences += [Sequence(output, i, self._setup, streaming, salt) for i in range(params.best_of)]
                self._changed.notify()
        return output

    def shutdown(self) -> None:
        """Open requests get no response."""
        with self._changed:
            self.alive = False
            self._changed.notify()
        self._thread.join()

    def _refusal(self, prompt: list[int], params: Any) -> str | None:
        unchunked = not self._args.enable_chunked_prefill
        faults = {
            "a kernel is missing": os.environ.get("STANDIN_FAULT") == "generate",
            "max_tokens must be above 0": params.max_tokens < 1,
            "top_p must be above 0": params.top_p == 0,
            "stop and bad were not tokenized": params.stop or params.bad,
            "guided decoding needs a tokenizer": params.guided_decoding,
            "the prompt leaves no room": len(prompt) >= self._setup.max_seq_len,
            "the prompt is above max_num_tokens": unchunked and len(prompt) > self._args.max_num_tokens,
            "a token id is out of range": max(prompt) >= self._model.config.vocab_size,
        }
        return next((message for message, found in faults.items() if found), None)

    def _search(self, output: RequestOutput) -> None:
        """Each step replaces every beam's tokens."""
        params, prompt = output._params, torch.tensor([output.prompt_token_ids])
        width = params.best_of
        for length in range(1, params.max_tokens + 1):
            beams = self._model.generate(
                prompt, num_beams=width, num_return_sequences=width, max_new_tokens=length, do_sample=False
            )
            last = length == params.max_tokens
            for index, beam in enumerate(beams[:, prompt.shape[1] :].tolist()):
                reason = "length" if last else None
                output._put(Response(index, beam, finish_reason=reason, final=last and index == width - 1))

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            time.sleep(self.step_seconds)
            with self._changed:
                self._changed.wait_for(lambda: self.sequences or not self.alive)
                if not self.alive:
                    return
                # A request that is aborted while it waits is dropped without a response.
                self.sequences = [s for s in self.sequences if not s.done and (s.computed or not s.output.aborted())]
                batch = self.sequences[: self._setup.max_batch_size]
            self.largest_batch = max(self.largest_batch, len(batch))
            try:
                self._step(sorted(batch, key=lambda s: s.computed >= len(s.prompt)))  # prompts come first
            except Exception as error:
                for sequence in batch:  # whoever caused it
                    sequence.done = True
                    sequence.output._put(Response(error=repr(error), final=True))

    def _step(self, batch: list[Sequence]) -> None:
        if not batch:
            return
        wanted = [sequence.wants_context for sequence in batch]
        parts = [self._forward(sequence, all_rows=any(wanted)) for sequence in batch]
        logits = torch.cat(parts)
        own_rows = logits.split([len(part) for part in parts])
        for place, (sequence, rows) in enumerate(zip(batch, own_rows, strict=True)):
            if sequence.processor and os.environ.get("STANDIN_FAULT") != "processors":
                self._process(sequence, rows[-1], logits[place])
        for sequence, rows, wants in zip(batch, own_rows, wanted, strict=True):
            if wants:
                sequence.context_rows.append(rows.clone())
            self._advance(sequence, rows[-1])

    def _forward(self, sequence: Sequence, all_rows: bool) -> torch.Tensor:
        start, prompt = sequence.computed, sequence.prompt
        if not start:
            sequence.cached_tokens = self._reusable(sequence)
        first_row = start or sequence.cached_tokens
        end = min(len(sequence.tokens), first_row + self._args.max_num_tokens)
        ids = torch.tensor([sequence.tokens[start:end]])
        rows = end - first_row if all_rows else 1
        result = self._model(ids, **{self._cache_name: sequence.cache}, use_cache=True, logits_to_keep=rows)
        sequence.cache, sequence.computed = getattr(result, "cache", None) or result.past_key_values, end
        if start < len(prompt) <= end:
            self._blocks.update((sequence.salt, *prompt[:n]) for n in range(_BLOCK, len(prompt) + 1, _BLOCK))
        return result.logits[0].float()

    def _reusable(self, sequence: Sequence) -> int:
        ends = range(_BLOCK, len(sequence.prompt), _BLOCK) if self._setup.reuse else ()
        return max((n for n in ends if (sequence.salt, *sequence.prompt[:n]) in self._blocks), default=0)

    def _process(self, sequence: Sequence, own_row: torch.Tensor, row_at_its_place: torch.Tensor) -> None:
        assert 4 <= len(inspect.signature(sequence.processor).parameters) <= 5
        request_id, tokens = sequence.output.request_id, list(sequence.tokens)
        if not self._setup.compiled:  # also after each chunk of a prompt
            stale = not self._args.disable_overlap_scheduler and len(tokens) > len(sequence.prompt)
            sequence.processor(request_id, row_at_its_place.view(1, 1, -1), [tokens[: len(tokens) - stale]], None, None)
        elif sequence.computed == len(tokens):
            padded = torch.nn.functional.pad(own_row, (0, _PADDING), value=1e4)
            sequence.processor(request_id, padded.view(1, 1, -1), [tokens], 0, None)
            own_row.copy_(padded[:-_PADDING])

    def _advance(self, sequence: Sequence, logits: torch.Tensor) -> None:
        compiled = self._setup.compiled
        sequence.late_steps -= sequence.output.aborted()
        if sequence.late_steps < 0:
            sequence.cancel()
        elif sequence.computed == len(sequence.tokens):
            generator = sequence.generator if compiled else self._generator
            sequence.accept(sample(logits, sequence.params, generator, compiled), logits)
        if response := sequence.response(getattr(self._args, "stream_interval", 1)):
            response.final = all(s.done for s in self.sequences if s.output is sequence.output)
            sequence.output._put(response)
