"""Cases that no engine here produces on demand."""

import json

import msgspec
import numpy as np
import pytest

from triton_tally.gateway.openai.completions import plan_completion
from triton_tally.gateway.openai.schema import CompletionRequest
from triton_tally.protocol.errors import Unavailable
from triton_tally.settings import Settings


def choices(**fields):
    return plan_completion(CompletionRequest(model="ensemble", prompt="Hi", **fields), Settings()).choices


def test_alternatives_that_print_alike_stay_distinct_and_the_chosen_one_keeps_its_name():
    (choice,) = choices(logprobs=3)
    response = {
        "text_output": [b"a"],
        "output_ids": [[9]],
        "output_tokens": [[b"a"]],
        "output_log_probs": [[[-4.0]]],
        "output_text_offsets": [[0]],
        "top_ids": [[[1, 2, 3]]],
        "top_tokens": [[[b"a", b"b", b"b"]]],
        "top_log_probs": [[[-1.0, -2.0, -3.0]]],
    }
    response = {name: np.array(value, object) for name, value in response.items()}
    choice.add(response, choice.entries_of(response))
    logprobs = json.loads(msgspec.json.encode(choice.whole()))["logprobs"]
    assert logprobs["top_logprobs"] == [{"a (id 1)": -1, "b": -2, "b (id 3)": -3, "a": -4}]


def test_a_generation_that_the_server_cancelled_is_no_normal_finish():
    with pytest.raises(Unavailable):
        choices()[0].add({"finish_reason": np.array([[b"cancelled"]], object)}, {})


def test_a_negative_seed_wraps_and_a_prompts_choices_are_one_request():
    (inputs,) = plan_completion(CompletionRequest(model="m", prompt="Hi", seed=-1, n=3), Settings()).prompts
    assert (inputs["seed"], inputs["num_return_sequences"]) == (2**64 - 1, 3)
