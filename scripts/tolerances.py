"""`make tolerances`: how far rounding alone moves the logprobs that `tally verify` compares.

transformers stands in for a sound server. It answers verify's prompts in a 16-bit type, token by token with a KV
cache, and verify's own comparison scores the answers against float32.
"""

import argparse
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from triton_tally.builder.source import Source
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.verify.cases import NEW_TOKENS, SAMPLED, SAMPLED_INPUTS, TEXTS, TOP
from triton_tally.verify.numeric import default_tolerance, log_prob_errors
from triton_tally.verify.reference import LiveScorer
from triton_tally.verify.tokenizer import ReferenceTokenizer
from triton_tally.verify.transcript import Transcript

_SEEDS = 60  # ten times as many as one run of verify has


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    source = Source.load(arguments.model, trust_remote_code=False)
    tokenizer, scorer = ReferenceTokenizer(source), LiveScorer(source, arguments.device, trust_remote_code=False)
    requests = [(text, {"max_tokens": NEW_TOKENS, "return_prompt_log_probs": True}) for text in TEXTS.values()]
    requests += [(TEXTS[SAMPLED], SAMPLED_INPUTS | {"seed": seed}) for seed in range(_SEEDS)]
    print("| Precision | Values | Mean error | Largest error | Tolerance |\n|---|---|---|---|---|")
    for precision in ("float16", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(source.weights(), dtype=getattr(torch, precision))
        model = model.to(arguments.device).eval()
        transcripts = [_answer(model, tokenizer.encode(text), inputs) for text, inputs in requests]
        errors = [error for kind in log_prob_errors(transcripts, scorer).values() for error in kind]
        figures = f"{len(errors):,} | {fmean(errors):.3f} | {max(errors):.3f} | {default_tolerance(precision):g}"
        print(f"| {precision} | {figures} |", flush=True)


@torch.no_grad()
def _answer(model: Any, prompt: list[int], inputs: dict[str, Any]) -> Transcript:
    generator = torch.Generator().manual_seed(inputs.get("seed", 0))
    ids, rows, cache, unread = [], [], None, prompt
    for _ in range(inputs["max_tokens"]):
        output = model(torch.tensor([unread], device=model.device), past_key_values=cache, use_cache=True)
        rows += output.logits[0].float().log_softmax(-1).cpu()
        if temperature := inputs.get("temperature"):
            ids.append(int(torch.multinomial((rows[-1] / temperature).softmax(-1), 1, generator=generator)))
        else:
            ids.append(int(rows[-1].argmax()))
        cache, unread = output.past_key_values, ids[-1:]
    response = {"output_ids": np.array(ids)}
    parts = [("output", "top", rows[-len(ids) :], ids), ("prompt", "prompt_top", rows[: -len(ids)], prompt[1:])]
    for prefix, top_prefix, part, tokens in parts:
        log_probs = torch.stack(part)
        best = log_probs.topk(TOP)
        response[f"{prefix}_log_probs"] = log_probs[range(len(tokens)), tokens].numpy()
        response |= {f"{top_prefix}_ids": best.indices.numpy(), f"{top_prefix}_log_probs": best.values.numpy()}
    return Transcript("", inputs, prompt, [response])


if __name__ == "__main__":
    main()
