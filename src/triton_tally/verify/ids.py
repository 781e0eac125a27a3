"""Ids that go in and come out: the checks that compare one request with another, or with the tokenizer."""

from collections.abc import Iterator

from triton_tally.verify.tokenizer import ReferenceTokenizer
from triton_tally.verify.transcript import Transcript


def tokenizing_faults(t: Transcript, tokenizer: ReferenceTokenizer) -> Iterator[str]:
    if t.inputs.get("tokenize_only") and t.joined("prompt_ids") != t.prompt:
        yield "prompt_ids differ from the tokenizer's"
    if t.inputs.get("detokenize_only") and t.text != tokenizer.spell(t.prompt):
        yield f"the text is {t.text!r}, and the tokenizer gives {tokenizer.spell(t.prompt)!r}"
    if t.last("input_token_len") != len(t.prompt):
        yield f"input_token_len is {t.last('input_token_len')}, and the tokenizer gives {len(t.prompt)}"


def returned_id_faults(t: Transcript, tokenizer: ReferenceTokenizer) -> Iterator[str]:
    """For a request with `return_token_ids` and no logprobs."""
    if t.joined("prompt_ids") != t.prompt:
        yield "prompt_ids differ from the tokenizer's"
    if len(t.ids) != t.last("output_token_len"):
        yield f"{len(t.ids)} ids came, and output_token_len is {t.last('output_token_len')}"
    # Tokenizers differ over bytes that form no character.
    if "\ufffd" not in t.text and tokenizer.decode(t.prompt) + t.text != tokenizer.decode(t.prompt + t.ids):
        yield f"the text is {t.text!r}, and the ids give {tokenizer.decode(t.ids)!r}"


def round_trip_faults(generation: Transcript, sent_back: Transcript, tolerance: float) -> Iterator[str]:
    """`sent_back` scored the prompt and the generated ids of `generation` as one prompt."""
    generated = generation.joined("output_log_probs")
    scored = sent_back.joined("prompt_log_probs")[len(generation.prompt) - 1 :]
    if len(scored) != len(generated):
        yield f"{len(scored)} logprobs came back for {len(generated)} ids"
    elif wrong := sum(not abs(a - b) <= tolerance for a, b in zip(generated, scored, strict=True)):
        yield f"{wrong} of {len(generated)} logprobs changed by more than {tolerance:g}"
