"""Logits processors that write down what the library shows them. The workers import this module."""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path


@dataclass
class Notes:
    path: Path

    def add(self, **note):
        with self.path.open("a") as file:
            print(json.dumps(note), file=file)

    def read(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]


@dataclass
class Forcer:
    """Leaves one token to pick."""

    notes: Notes
    token: int
    calls: int = 0

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        self.calls += 1
        self.notes.add(shape=list(logits.shape), tokens=len(token_ids[0]))
        force(logits, self.token, stream_ptr)


@dataclass
class BatchForcer:
    notes: Notes
    token: int

    def __call__(self, req_ids, logits, token_ids, stream_ptr, client_ids):
        self.notes.add(ids=client_ids, shapes=[list(one.shape[:2]) for one in logits], tokens=len(token_ids[0][0]))
        for one in logits:
            force(one, self.token, stream_ptr)


@dataclass
class StepForcer:
    """Wraps the method that Tally's hook wraps, for as long as its request runs."""

    notes: Notes
    token: int

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        executor_class = import_module("tensorrt_llm._torch.pyexecutor.py_executor").PyExecutor
        sample_async = executor_class._sample_async

        def hooked(executor, batch, outputs):
            executor_class._sample_async = sample_async
            (request,) = batch.context_requests + batch.generation_requests
            count = request.get_num_tokens(0)
            self.notes.add(tokens=count, last=request.get_token(0, count - 1), dimensions=outputs["logits"].dim())
            force(outputs["logits"][0], self.token, None)
            return sample_async(executor, batch, outputs)

        executor_class._sample_async = hooked


def force(logits, token, stream_ptr):
    import torch

    stream = torch.cuda.ExternalStream(stream_ptr) if stream_ptr else None
    with torch.inference_mode(), torch.cuda.stream(stream):
        logits.fill_(-torch.inf)
        logits[..., token] = 0
