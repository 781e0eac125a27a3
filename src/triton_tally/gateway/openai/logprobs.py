"""OpenAI's `logprobs` object, in its two forms."""

from collections.abc import Iterator

from triton_tally.client import Response
from triton_tally.gateway.core.logprobs import as_column, entries_of, rows_of, tokens_of, values_of
from triton_tally.gateway.core.plan import Columns

COMPLETION_OUTPUTS = (
    *(f"{part}_{name}" for part in ("output", "prompt") for name in ("ids", "tokens", "log_probs")),
    *(f"{part}_{name}" for part in ("top", "prompt_top") for name in ("ids", "tokens", "log_probs")),
    *("output_text_offsets", "prompt_text_offsets"),
)
COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

_TOKENS_AT_ONCE = 256


def chat_columns(response: Response) -> Columns:
    return {"content": entries_of(response)}


def completion_columns(response: Response) -> Columns:
    columns: Columns = {name: [] for name in COMPLETION_COLUMNS}
    if "prompt_ids" in response:
        _add_scored(columns, response, "prompt", "prompt_top")
    _add_scored(columns, response, "output", "top")
    return columns


def _add_scored(columns: Columns, response: Response, part: str, top: str) -> None:
    ids, tokens, logprobs = (
        values_of(response, f"{part}_ids"),
        tokens_of(response, part),
        values_of(response, f"{part}_log_probs"),
    )
    unscored = [None] * (len(ids) - len(logprobs))  # nothing predicts a prompt's first token
    columns["tokens"] += as_column(tokens)
    columns["token_logprobs"] += as_column(unscored + logprobs)
    columns["text_offset"] += as_column(values_of(response, f"{part}_text_offsets"))
    columns["top_logprobs"] += as_column(unscored)
    chosen = list(zip(ids[len(unscored) :], tokens[len(unscored) :], logprobs, strict=True))
    for rows, piece in _pieces(response, top, len(chosen)):
        flat = values_of(piece, f"{top}_ids"), tokens_of(piece, top), values_of(piece, f"{top}_log_probs")
        alternatives = (rows_of(column, len(chosen[rows])) for column in flat)
        columns["top_logprobs"] += as_column(list(map(_by_token, chosen[rows], *alternatives)))


def _pieces(response: Response, top: str, count: int) -> Iterator[tuple[slice, Response]]:
    """The alternatives of a few hundred tokens at a time, since as Python objects they take ten times the memory."""
    names = [name for name in (f"{top}_ids", f"{top}_tokens", f"{top}_log_probs") if name in response]
    for start in range(0, count, _TOKENS_AT_ONCE):
        rows = slice(start, start + _TOKENS_AT_ONCE)
        yield rows, {name: response[name][:, rows] for name in names}


def _by_token(
    chosen: tuple[int, str, float], ids: list[int], tokens: list[str], values: list[float]
) -> dict[str, float]:
    """The alternatives and the chosen token, which keeps its plain name if another prints the same."""
    chosen_id, chosen_token, chosen_logprob = chosen
    logprobs = dict(zip(tokens, values, strict=True))
    if len(logprobs) < len(tokens) or (chosen_token in logprobs and ids[tokens.index(chosen_token)] != chosen_id):
        logprobs = {}
        for token_id, token, logprob in zip(ids, tokens, values, strict=True):
            clashes = token in logprobs or (token == chosen_token and token_id != chosen_id)
            logprobs[f"{token} (id {token_id})" if clashes else token] = logprob
    logprobs[chosen_token] = chosen_logprob
    return logprobs
