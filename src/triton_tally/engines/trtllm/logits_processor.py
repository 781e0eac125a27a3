"""The logits processor through which Tally's sampler runs inside the library's workers."""

import math
import struct
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from triton_tally.engines.trtllm import score_file
from triton_tally.engines.trtllm.guide import Grammar, GuideMatcher
from triton_tally.engines.trtllm.sampler import Sampler
from triton_tally.protocol.engine import LOG_PROB_FLOOR, EngineRequest
from triton_tally.protocol.errors import InvalidRequest, RequestError
from triton_tally.sampling.grammar import FIELD


@dataclass
class SamplerLogitsProcessor:
    """Picks each token, notes it in the score file, and leaves the library's greedy search no other choice.

    It is pickled to the workers. An exception here would fail the whole batch, so none gets out.
    """

    request: EngineRequest  # with a seed
    grammar: Grammar | None
    vocab_size: int
    score_path: str
    top: int
    _sampler: Sampler | None = None
    _failed: bool = False

    def __call__(
        self,
        req_id: int,
        logits: torch.Tensor,
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        if self._failed:
            return
        tokens = token_ids[0]
        position = len(tokens) - len(self.request.prompt)
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream_ptr)) if stream_ptr else nullcontext():
                record = self._sample(logits[(0,) * (logits.dim() - 1)], tokens)
            score_file.write_record(self.score_path, self.top, position, record)
        except Exception as error:
            self._failed = True
            failure = error if isinstance(error, RequestError) else RequestError(f"Sampling failed: {error}")
            score_file.write_failure(self.score_path, self.top, position, failure)

    def _sample(self, row: torch.Tensor, tokens: list[int]) -> bytes:
        logits = row[: self.vocab_size]  # the library pads the vocabulary
        if self._sampler is None:
            guide = GuideMatcher(self.grammar, self.request.end_ids) if self.grammar else None
            self._sampler = Sampler(self.request, guide, logits)
        token = self._sampler.pick(logits, tokens).view(1)
        log_probs = logits.float().log_softmax(0).clamp_min_(LOG_PROB_FLOOR)
        top = log_probs.topk(self.top)
        fields = [(token + 1).float(), log_probs[token], top.indices.float(), top.values]
        record = torch.cat(fields).cpu().numpy()  # the one wait for the device
        if math.isnan(record[1]):
            raise RequestError("The model's logits are not numbers")
        if not record[0]:
            field = FIELD if self.grammar else "bad_words"
            raise InvalidRequest(f"{field} leaves no token to pick, given the other options", field)
        row.fill_(-math.inf)
        row[int(record[0]) - 1] = 0
        guide = self._sampler.guide
        return record.tobytes() + struct.pack("f", guide.seconds if guide else 0)
