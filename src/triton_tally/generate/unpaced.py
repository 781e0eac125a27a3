"""For `--no-pacing`, under which each token is a response however many the engine reports at once."""

from collections.abc import Iterable, Iterator

from triton_tally.protocol.engine import Update


def token_by_token(updates: Iterable[Update]) -> Iterator[Update]:
    for update in updates:
        ids, scores = update.ids, update.scores
        if len(ids) < 2 or update.key < 0 or update.error:
            yield update
            continue
        yield Update(update.key, (), None, False, update.prompt_scores, update.cached_tokens)
        for end, token in enumerate(ids, start=1):
            yield Update(update.key, [token], scores and scores.part(end - 1, end), update.finished and end == len(ids))
