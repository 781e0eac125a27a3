"""Tiny random models, and a way to drive the engine without Triton."""

import itertools
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tests.greedy import assert_greedy
from tests.ranks import assert_ranks
from triton_tally.builder.build import build_engine
from triton_tally.engines.recipe import BuildOptions
from triton_tally.engines.registry import start_engine
from triton_tally.protocol.engine import EngineRequest, Scores, Update
from triton_tally.protocol.errors import RequestError
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

VOCAB_SIZE = 1100  # more ids than the tokenizer has, as in many real models
CONTEXT = 512
END = 256
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # large enough for attention to matter
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
}


def save_checkpoint(folder: Path, model_type: str, dtype: str = "float32", **changes: Any) -> Any:
    """Write a checkpoint with a byte tokenizer, and return its model in float32."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {name: value for name, value in (SHAPE | changes).items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def build(checkpoint: Path, **options: Any) -> EngineDir:
    target = checkpoint.with_name(f"{checkpoint.name}-engine")
    return build_engine(str(checkpoint), "openvino", BuildOptions(**options), lambda _: None, target)


def random_ids(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(256, size=count).tolist()


@dataclass
class Result:
    request: EngineRequest
    ids: list[int] = field(default_factory=list)
    scores: Scores = field(default_factory=Scores)
    prompt_scores: Scores | None = None
    cached_tokens: int | None = None
    error: RequestError | None = None
    ended: bool = False

    def add(self, update: Update) -> None:
        assert not self.ended
        self.ids += update.ids
        if update.scores:
            self.scores.extend(update.scores)
        self.prompt_scores = self.prompt_scores or update.prompt_scores
        if update.cached_tokens is not None:
            self.cached_tokens = update.cached_tokens
        self.error = update.error
        self.ended = update.finished or update.error is not None


class Driver:
    def __init__(self, directory: EngineDir, **settings: Any) -> None:
        self._reports: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
        self._keys = itertools.count()
        self.results: dict[int, Result] = {}
        self.history: list[Update] = []
        self._gate = threading.Lock()
        self._at_gate = threading.Event()
        self.engine = start_engine(directory, Settings(**settings), self._sink)

    def _sink(self, updates: list[Update]) -> None:
        self._reports.put(updates)
        if not self._gate.acquire(blocking=False):
            self._at_gate.set()
            self._gate.acquire()
        self._gate.release()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold the engine's thread in its sink, so that it finds all that is submitted meanwhile at once."""
        with self._gate:
            self._at_gate.clear()
            self.submit(EngineRequest([0], 0))
            assert self._at_gate.wait(30)
            yield

    def submit(self, request: EngineRequest) -> int:
        key = next(self._keys)
        self.results[key] = Result(request)
        self.engine.submit(key, request)
        return key

    def read(self) -> None:
        for update in self._reports.get(timeout=30):
            self.history.append(update)
            self.results[update.key].add(update)

    def finish(self, key: int) -> Result:
        while not self.results[key].ended:
            self.read()
        return self.results[key]

    def together(self, *requests: EngineRequest) -> list[Result]:
        """Submit them so that the engine finds them all at once."""
        with self.paused():
            keys = [self.submit(request) for request in requests]
        return [self.finish(key) for key in keys]

    def run(self, *requests: EngineRequest) -> list[Result]:
        return [self.finish(key) for key in [self.submit(request) for request in requests]]


def assert_matches(model: Any, result: Result, tolerance: float = 1e-3) -> None:
    """A greedy result has the ids and every logprob that transformers gives."""
    import torch

    request, top = result.request, result.request.top_log_probs
    assert (result.error, len(result.ids)) == (None, request.max_tokens)
    ids = torch.tensor(request.prompt + result.ids)
    with torch.no_grad():
        rows = model(ids[None]).logits[0, :-1].log_softmax(-1)
    cut = len(request.prompt) - 1
    assert_greedy(rows[cut:], result.ids, tolerance)
    asked = [(result.scores, slice(cut, None))] if request.log_probs else []
    asked += [(result.prompt_scores, slice(cut))] if request.prompt_log_probs else []
    selected = rows[cut:, list(request.log_prob_token_ids)].flatten()
    np.testing.assert_allclose(result.scores.selected_log_probs, selected, atol=tolerance)
    if request.prompt_ranks:
        assert_ranks(rows[:cut], request.prompt[1:], result.prompt_scores.ranks, tolerance)
    elif request.prompt_log_probs:
        assert not result.prompt_scores.ranks
    for scores, part in asked:
        chosen = rows[part].gather(1, ids[1:][part, None]).flatten()
        named = rows[part].gather(1, torch.tensor(scores.top_ids).long().view(len(chosen), top)).flatten()
        np.testing.assert_allclose(scores.log_probs, chosen, atol=tolerance)
        np.testing.assert_allclose(scores.top_log_probs, rows[part].topk(top).values.flatten(), atol=tolerance)
        np.testing.assert_allclose(scores.top_log_probs, named, atol=tolerance)


def save_adapter(folder: Path, model: Any, seed: int = 0, dtype: str = "float32", **config: Any) -> Any:
    """Have PEFT write a random adapter for the model, and return a copy of the model with it, as PEFT loads it."""
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model

    torch.manual_seed(seed)
    is_conv1d = model.config.model_type == "gpt2"
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=is_conv1d, **config)
    get_peft_model(deepcopy(model), lora).to(getattr(torch, dtype)).save_pretrained(folder)
    return PeftModel.from_pretrained(deepcopy(model), folder).eval()
