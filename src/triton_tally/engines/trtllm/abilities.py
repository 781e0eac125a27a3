"""What one running library can do exactly, and what Tally's sampler can do beside it."""

from dataclasses import dataclass, field
from typing import Literal

SamplerMode = Literal["batch", "request"]  # how many requests one call of Tally's sampler takes
Option = Literal["penalties", "logit_bias", "bad_words", "min_p"]


@dataclass
class Abilities:
    compiled: bool  # a TensorRT engine, and not the PyTorch backend
    since_1_3: bool  # the library's version
    vocab_size: int
    max_prompt_len: int
    max_logit_rows: int  # for how many tokens the library may hold all the logits at once
    context_logits: bool = True
    speculation: Literal["greedy", "sampled"] | None = None  # what its kind of speculative decoding can do
    no_sampler: str | None = None  # why Tally's sampler cannot run in the workers, if it cannot
    no_guides: str | None = None
    native: set[Option] = field(default_factory=set)  # those of `expected` that the start-up check has confirmed

    @property
    def expected(self) -> set[Option]:
        """The options that this backend's sampler should apply as Tally defines them.

        The PyTorch backend of 1.2 ignores them, except for a bias. That stops its executor when the last request of
        a batch has none, and the fix is not known to be in 1.3.
        """
        if self.compiled:
            return {"penalties", "logit_bias", "bad_words", "min_p"}
        return {"penalties", "bad_words", "min_p"} if self.since_1_3 else set()
