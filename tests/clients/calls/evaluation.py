import lm_eval
from lm_eval.tasks import TaskManager


def scores(backend, **model_args):
    """Each choice's log-likelihood, and whether greedy decoding would have written it."""
    tasks = TaskManager(include_path="tests/clients/task", include_defaults=False)
    results = lm_eval.simple_evaluate(
        backend, model_args, tasks=["everyday"], task_manager=tasks, device="cpu", bootstrap_iters=0
    )
    return [score for sample in results["samples"]["everyday"] for score in sample["filtered_resps"]]
