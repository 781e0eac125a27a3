"""In-flight batching, as both backends do it. Each has its own way from a batch's logits to its tokens."""

import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from .._version import NEW
from .lora import Weights, read_adapter
from .messages import Abort, Response, Submission
from .model import load_model
from .sequence import BLOCK, Sequence
from .setup import Setup, has_fault

_STEPS_AFTER_AN_ABORT = 2


@dataclass
class ScheduledRequests:
    context_requests: list[Sequence]
    generation_requests: list[Sequence]

    def all_requests(self) -> list[Sequence]:
        return self.context_requests + self.generation_requests


class BaseExecutor:
    def __init__(self, setup: Setup, args: Any) -> None:
        self._setup, self._args = setup, args
        self._model = load_model(setup)
        self._blocks: set[tuple[Any, ...]] = set()
        self._adapters: dict[int, Weights] = {}
        self.sequences: list[Sequence] = []
        self.stopped = False  # whether this step's responses are the loop's last
        # For tests that run it in their own process.
        self.step_seconds = float(os.environ.get("STANDIN_STEP_SECONDS", 0))
        self.largest_batch = self.pauses = 0

    def step(self, messages: list[Submission | Abort]) -> list[Response]:
        time.sleep(self.step_seconds)
        responses = [refusal for message in messages if (refusal := self._take(message))]
        batch = self._schedule()
        self.largest_batch = max(self.largest_batch, len(batch.all_requests()))
        self._run(batch)
        for sequence in self.sequences:
            if sequence.steps_left is not None:
                sequence.steps_left -= 1
                if sequence.steps_left < 0:
                    sequence.cancel()
            if response := sequence.response(getattr(self._args, "stream_interval", 1)):
                responses.append(response)
            if sequence.done:
                self._store_blocks(sequence)
        self.sequences = [sequence for sequence in self.sequences if not sequence.done]
        return responses

    def _run(self, batch: ScheduledRequests) -> None:
        raise NotImplementedError

    def _take(self, message: Submission | Abort) -> Response | None:
        if isinstance(message, Submission):
            if error := self._refusal(
                message.images["input_ids"][0].tolist() if message.images else message.prompt, message.params
            ):
                return Response(message.request_id, error=error)
            self.sequences.append(Sequence(message, self._setup))
            self.sequences[-1].adapter = self._adapter(message.lora)
            return None
        for sequence in [sequence for sequence in self.sequences if sequence.py_request_id == message.request_id]:
            sequence.steps_left = _STEPS_AFTER_AN_ABORT
            if sequence.cached_tokens is None:  # a request that still waits is dropped without a response
                self.sequences.remove(sequence)
        return None

    def _adapter(self, request: Any) -> Weights:
        """Without a lora_config, the base model answers and nothing says so. Cached prefixes know of no adapter."""
        if not (request and self._args.lora_config) or has_fault("adapters"):
            return {}
        if request.lora_int_id not in self._adapters:  # whatever the path holds now
            if len(self._adapters) == self._args.lora_config.max_cpu_loras:
                in_use = [id(sequence.adapter) for sequence in self.sequences]
                idle = [number for number, weights in self._adapters.items() if id(weights) not in in_use]
                assert idle, "the cache is full of adapters that requests are using"
                del self._adapters[idle[0]]
            self._adapters[request.lora_int_id] = read_adapter(request.lora_path, self._args.lora_config)
        return self._adapters[request.lora_int_id]

    def _refusal(self, prompt: list[int], params: Any) -> str | None:
        unchunked = not self._args.enable_chunked_prefill
        faults = {
            "a kernel is missing": has_fault("generate"),
            "max_tokens must be above 0": params.max_tokens < 1,
            "top_p must be above 0": params.top_p == 0,
            "stop and bad were not tokenized": params.stop or params.bad,
            "guided decoding needs a tokenizer": params.guided_decoding,
            "the stand-in has one sequence for each request": params.best_of > 1,
            "the prompt leaves no room": len(prompt) >= self._setup.max_seq_len,
            "the prompt is above max_num_tokens": unchunked and len(prompt) > self._args.max_num_tokens,
            "a token id is out of range": max(prompt) >= self._model.vocab_size,
        }
        return next((message for message, found in faults.items() if found), None)

    def _schedule(self) -> ScheduledRequests:
        """In order of arrival, as many as the KV cache holds. By default each is sure to be able to finish."""
        pauses = self._args.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION"
        room, batch = self._args.kv_cache_config.max_tokens or 1 << 62, ScheduledRequests([], [])
        unfinished = [sequence for sequence in self.sequences if sequence.needs_a_step]
        for sequence in unfinished[: self._setup.max_batch_size]:
            room -= len(sequence.text) + 1 if pauses else sequence.py_orig_prompt_len + sequence.max_tokens
            if room >= 0:
                is_prompt = sequence.computed < sequence.prompt_len
                (batch.context_requests if is_prompt else batch.generation_requests).append(sequence)
            elif sequence.computed:
                self.pauses += 1
                sequence.pause(self._max_input_len)
        return batch

    @property
    def _max_input_len(self) -> int:
        return self._setup.max_seq_len

    @torch.inference_mode()
    def _forward(self, batch: ScheduledRequests) -> list[torch.Tensor]:
        """Each request's hidden states, one for every token that it has in this step."""
        rows = [self._forward_chunk(sequence) for sequence in batch.context_requests]
        in_graph = getattr(self._args, "cuda_graph_config", None) and not batch.context_requests
        for sequence in batch.generation_requests:
            adapter = {} if in_graph and not NEW else sequence.adapter  # 1.2 captures its graphs without adapters
            rows.append(self._states(sequence, len(sequence.text) - 1, len(sequence.text), adapter))
            sequence.computed += 1
        return rows

    def _forward_chunk(self, sequence: Sequence) -> torch.Tensor:
        start = sequence.computed
        first_row = start or self._reusable(sequence)  # the stand-in computes a cached prefix, but shows no rows
        if sequence.cached_tokens is None:
            sequence.cached_tokens = first_row
        end = sequence.computed = min(sequence.prompt_len, first_row + self._args.max_num_tokens)
        sequence.context_chunk_size, sequence.is_last_context_chunk = end - first_row, end == sequence.prompt_len
        sequence.context_current_position = first_row
        states = self._states(sequence, start, end, sequence.adapter)
        self._store_blocks(sequence)
        return states[first_row - start :]

    def _states(self, sequence: Sequence, start: int, end: int, adapter: Weights) -> torch.Tensor:
        if sequence.images:
            return self._model.forward_with_images(sequence.text, sequence.images, adapter)[start:end]
        states, sequence.cache = self._model.forward(sequence.text[start:end], sequence.cache, adapter)
        return states

    def _store_blocks(self, sequence: Sequence) -> None:
        ends = range(BLOCK, sequence.computed + 1, BLOCK)
        self._blocks.update((sequence.salt, hash(tuple(sequence.tokens[:end]))) for end in ends)

    def _reusable(self, sequence: Sequence) -> int:
        ends = range(BLOCK, sequence.prompt_len, BLOCK) if self._setup.reuse else ()
        return max((n for n in ends if (sequence.salt, hash(tuple(sequence.tokens[:n]))) in self._blocks), default=0)
