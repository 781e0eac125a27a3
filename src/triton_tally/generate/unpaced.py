"""For `--no-pacing`, under which each token is a response however many the engine reports at once."""

from collections.abc import Iterable, Iterator

from triton_tally.protocol.engine import Scores, Update


def token_by_token(updates: Iterable[Update]) -> Iterator[Update]:
    for update in updates:
        ids, scores = update.ids, update.scores
        if len(ids) < 2 or update.key < 0 or update.finished:
            yield update
            continue
        yield Update(update.key, (), None, False, update.prompt_scores, update.cached_tokens)
        for i, token in enumerate(ids):
            yield Update(update.key, [token], scores and _one(scores, i))


def _one(scores: Scores, i: int) -> Scores:
    top = len(scores.top_ids) // len(scores.log_probs)
    row = slice(i * top, (i + 1) * top)
    return Scores(scores.log_probs[i : i + 1], scores.top_ids[row], scores.top_log_probs[row])
