"""The independent reference: transformers in float32."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


class Reference:
    def __init__(self, model):
        # The generic class takes tokenizer.json as it is. In transformers 5, a model's own class rebuilds it.
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def encode(self, text):
        return self.tokenizer(text)["input_ids"]

    @torch.no_grad()
    def distributions(self, ids):
        """Row i holds the logprob of every token that could follow ids[i]."""
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    def log_probs(self, prompt, generated):
        """The logprob of each generated token."""
        rows = self.distributions([*prompt, *generated])[len(prompt) - 1 : -1]
        return rows[range(len(generated)), generated]

    def generate(self, prompt, max_tokens, **options):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)} | options
        return self.model.generate(ids, max_new_tokens=max_tokens, **options)[0, len(prompt) :].tolist()
