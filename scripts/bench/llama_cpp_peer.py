"""llama.cpp as a peer, through its C API and with no server. It runs in llama.cpp's own environment."""

import os

import llama_cpp as llama
import numpy as np
from llama_cpp._logger import set_verbose

_SEQUENCES, _CONTEXT = 8, 512  # tokens for each sequence

set_verbose(False)


class LlamaCpp:
    """Its defaults throughout, the float16 KV cache included, with a thread for each core."""

    def __init__(self, file: str) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = _SEQUENCES * _CONTEXT, _SEQUENCES
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = llama.llama_init_from_model(model, options)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(options.n_ctx, 0, 1)

    def generate(self, prompts: list[list[int]], tokens: int) -> int:
        """Greedily, and with no logprobs."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        pending, positions = prompts, [0] * len(prompts)
        for _ in range(tokens):
            rows = self._decode(pending, positions, every_row=False)
            positions = [position + len(ids) for position, ids in zip(positions, pending, strict=True)]
            pending = [[int(row.argmax())] for row in rows]
        return tokens * len(prompts)

    def score(self, ids: list[int]) -> list[float]:
        """The logprob of each id after the first."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        rows = (row.astype(float) for row in self._decode([ids[:-1]], [0], every_row=True))
        return [float(row[token] - np.logaddexp.reduce(row)) for row, token in zip(rows, ids[1:], strict=True)]

    def _decode(self, sequences: list[list[int]], positions: list[int], every_row: bool) -> list[np.ndarray]:
        batch, count, wanted = self._batch, 0, []
        for number, (ids, start) in enumerate(zip(sequences, positions, strict=True)):
            for offset, token in enumerate(ids):
                batch.token[count], batch.pos[count] = token, start + offset
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, number
                batch.logits[count] = every_row or offset == len(ids) - 1
                wanted += [count] * batch.logits[count]
                count += 1
        batch.n_tokens = count
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (llama.llama_get_logits_ith(self._context, row) for row in wanted)
        return [np.ctypeslib.as_array(row, (self._vocab_size,)) for row in rows]
