"""Who samples what. That each way gives the contract's result is tested in the other files."""

import pytest

from triton_tally.engines.trtllm.routing import Abilities, needs_tally_sampler
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling

BACKENDS = {"trt": (True, False), "1.2": (False, False), "1.3": (False, True)}


@pytest.mark.parametrize(
    ("sampling", "log_probs", "by_the_library"),
    [
        ({}, False, "trt 1.2 1.3"),
        ({"temperature": 0.7, "top_k": 40, "top_p": 0.9}, False, "trt 1.2 1.3"),
        ({}, True, ""),
        ({"temperature": 1.0}, True, ""),
        ({"temperature": 1.0, "seed": 1}, False, ""),
        ({"temperature": 1.0, "top_k": 2000}, False, "1.2 1.3"),
        ({"temperature": 1e-3}, False, ""),
        ({"temperature": 1.0, "min_p": 0.1, "top_k": 9}, False, "trt 1.3"),
        ({"temperature": 1.0, "min_p": 0.1, "top_p": 0.9}, False, ""),
        ({"repetition_penalty": 1.1, "presence_penalty": 1.0, "frequency_penalty": -1.0}, False, "trt 1.3"),
        ({"presence_penalty": 1.0}, True, ""),
        ({"presence_penalty": 1e30}, False, ""),
        ({"logit_bias": {1: -100.0}}, False, "trt"),
        ({"logit_bias": {1: -100.0}}, True, ""),
        ({"bad_words": ((1,), (2,))}, False, "trt 1.3"),
        ({"bad_words": ((1,), (2, 3))}, False, ""),
        ({"allowed_ids": (1,)}, False, ""),
        ({"guide": Guide("json")}, False, ""),
    ],
)
def test_the_library_gets_what_it_does_exactly(sampling, log_probs, by_the_library):
    request = EngineRequest([1], 4, (2,), sampling=Sampling(**sampling), log_probs=log_probs)
    native = []
    for name, (compiled, since_1_3) in BACKENDS.items():
        abilities = Abilities(compiled, since_1_3, vocab_size=32000, max_prompt_len=99, max_logit_rows=99)
        abilities.native = abilities.expected
        if not needs_tally_sampler(request, abilities):
            native.append(name)
    assert native == by_the_library.split()
