"""The loop of the TensorRT backend, whose real one is C++."""

import torch
from tensorrt_llm.executor.executor import BaseExecutor, ScheduledRequests
from tensorrt_llm.executor.sampling import changed_logits, is_greedy, sample
from tensorrt_llm.executor.sequence import Sequence
from tensorrt_llm.executor.setup import has_fault

_PADDING = 16  # ids beyond the vocabulary, in the logits that processors see
_MAX_TOP_K = 1024
_INTERNAL_IDS = 1_000_000  # its own request ids are not the client's


class Executor(BaseExecutor):
    @torch.inference_mode()
    def _run(self, batch: ScheduledRequests) -> None:
        ready, last_rows = [], []
        for sequence, states in zip(batch.all_requests(), self._forward(batch), strict=True):
            wanted = states if sequence.py_return_context_logits else states[-1:]
            rows = self._model.after_head(self._model.lm_head(wanted).float())
            if sequence.py_return_context_logits and sequence in batch.context_requests:
                sequence.context_rows.append(rows)
            if sequence.computed == len(sequence.tokens):
                ready.append(sequence)
                last_rows.append(rows[-1])
        if not ready:
            return
        logits = torch.nn.functional.pad(torch.stack(last_rows), (0, _PADDING), value=1e4)
        if not has_fault("processors"):
            self._call_processors(ready, logits.unsqueeze(1).split(1))
        for sequence, row in zip(ready, logits[:, :-_PADDING], strict=True):
            params = sequence.params
            row = changed_logits(row, sequence, penalty_scale=1 if is_greedy(params) else params.temperature or 1)
            sequence.unrecorded = sample(row, params, sequence.generator, max_top_k=_MAX_TOP_K), row
            sequence.record()

    def _call_processors(self, sequences: list[Sequence], views: tuple[torch.Tensor, ...]) -> None:
        batched = []
        for sequence, view in zip(sequences, views, strict=True):
            own_id, client_id = sequence.py_request_id + _INTERNAL_IDS, sequence.py_request_id
            if processor := sequence.params.logits_processor:
                assert self._args.pipeline_parallel_size == 1, "the last stage does not know this logits processor"
                processor(own_id, view, [sequence.get_tokens(0)], 0, client_id)
            elif sequence.params.apply_batched_logits_processor:
                batched.append((own_id, view, [sequence.get_tokens(0)], client_id))
        if batched and not has_fault("hook"):
            own_ids, logits, tokens, client_ids = map(list, zip(*batched, strict=True))
            self._args.batched_logits_processor(own_ids, logits, tokens, 0, client_ids)
