"""lm-evaluation-harness on a few-shot task with four choices: `lm_eval_task.py MODEL`.

Each line that it reads has a backend, a sampler of shots, a number of questions and a seed. It answers with the seconds
that the evaluation took, and every choice's log-likelihood. Loading the model and the task is not timed.
It imports nothing of Tally's, because it runs in an environment of its own.
"""

import json
import random
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

_SHOTS = 5
_POOL = 50  # solved questions to draw the shots from
_AT_ONCE = 4
_SHIPS = ("Marigold", "Petrel", "Northern Star", "Alba", "Good Intent", "Kestrel", "Two Sisters", "Halcyon")
_CARGOES = ("salted cod", "oak planks", "raw wool", "roofing slate", "barley", "copper wire", "lamp oil", "apples")
_PORTS = ("Bergen", "Cork", "Gdansk", "Porto", "Leith", "Riga", "Brest", "Emden")


def question(draw: random.Random) -> dict[str, Any]:
    """Four entries of a harbour's log, and a question about one of them."""
    ships, cargoes, ports = (draw.sample(words, 4) for words in (_SHIPS, _CARGOES, _PORTS))
    loads = [f"{draw.randint(12, 98)} tons of {cargo}" for cargo in cargoes]
    entries = (
        f"The {ship} came from {port} with {load}." for ship, port, load in zip(ships, ports, loads, strict=True)
    )
    answer = draw.randrange(4)
    text = f"Log: {' '.join(entries)}\nQuestion: What did the {ships[answer]} carry?\nAnswer:"
    return {"text": text, "choices": loads, "answer": answer}


def write_task(folder: Path, sampler: str, questions: int, seed: int) -> None:
    draw, files = random.Random(seed), {}
    for split, count in (("train", _POOL), ("test", questions)):
        files[split] = str(folder / f"{split}.jsonl")
        Path(files[split]).write_text("".join(json.dumps(question(draw)) + "\n" for _ in range(count)))
    task = {
        "task": "harbour",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": sampler},
        "num_fewshot": _SHOTS,
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "harbour.yaml").write_text(json.dumps(task))


@cache
def load_backend(model: str, backend: str) -> Any:
    """`backend` is `hf`, or the URL of a server's completions."""
    from lm_eval.api.registry import get_model

    if backend == "hf":
        return get_model("hf")(pretrained=model, dtype="float32", device="cpu", batch_size=_AT_ONCE)
    return get_model("local-completions")(model=model, base_url=backend, num_concurrent=_AT_ONCE)


def evaluate(model: str, backend: str, sampler: str, questions: int, seed: int) -> tuple[float, list[float]]:
    import lm_eval
    from lm_eval.tasks import TaskManager

    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder), sampler, questions, seed)
        tasks = TaskManager(include_path=folder, include_defaults=False).load(["harbour"])
        tasks["tasks"]["harbour"].set_fewshot_seed(seed)
        loaded, start = load_backend(model, backend), time.perf_counter()
        samples = lm_eval.evaluate(loaded, tasks, bootstrap_iters=0)["samples"]["harbour"]
        return time.perf_counter() - start, [score for sample in samples for score, _ in sample["filtered_resps"]]


def main(model: str) -> None:
    for line in sys.stdin:
        print(json.dumps(evaluate(model, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
