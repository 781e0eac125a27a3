"""`tally score`."""

import argparse
import asyncio
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text as Plain

from triton_tally.cli.job import add_job_arguments, connection_from, progress_bar
from triton_tally.cli.options import add_name, add_number
from triton_tally.jobs.score import Score, Scorer, Text, read_texts
from triton_tally.protocol.model_names import DEFAULT
from triton_tally.runtime.errors import TallyError

_COLUMNS = {"tokens": ",", "bytes": ",", "logprob": ",.2f", "perplexity": ",.3f", "bits_per_byte": ".4f"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="a text, or JSON Lines with one a line")
    add_name(parser)
    add_number(parser, "--window", "tokens read at once (the model's context)", least=2)
    add_number(parser, "--stride", "tokens that the window moves (half of it)")
    reading = parser.add_mutually_exclusive_group()
    reading.add_argument("--field", metavar="NAME", help="read the files as JSON Lines, with the text in this field")
    reading.add_argument("--whole", action="store_true", help="read each file as one text, even if it holds JSON")
    parser.add_argument("--format", choices=("table", "json"), default="table", help="(%(default)s)")
    add_job_arguments(parser, concurrency=4)


def run(arguments: argparse.Namespace) -> int:
    texts = list(read_texts(arguments.files, arguments.field, whole=arguments.whole))
    method, scores = asyncio.run(_score(arguments, texts))
    total = Score.total(scores)
    if not total.tokens:
        raise TallyError("There is nothing to score: a text needs at least two tokens.")
    if arguments.format == "json":
        print(json.dumps(method | {"texts": list(map(_row, scores)), "total": _row(total)}, indent=2))
    else:
        Console().print(_table(scores + [total] * (len(scores) > 1)))
        print("{model}, with a window of {window:,} tokens and a stride of {stride:,}".format(**method))
    return 0


async def _score(arguments: argparse.Namespace, texts: list[Text]) -> tuple[dict[str, Any], list[Score]]:
    async with connection_from(arguments) as connection:
        card = await connection.model(arguments.name or DEFAULT)
        window, stride = _window_and_stride(arguments, card)
        scorer = Scorer(connection, card["id"], window, stride, arguments.concurrency)
        with progress_bar("characters", sum(len(text.content) for text in texts)) as bar:
            return {"model": card["id"], "window": window, "stride": stride}, await scorer.score_all(texts, bar.update)


def _window_and_stride(arguments: argparse.Namespace, card: dict[str, Any]) -> tuple[int, int]:
    if (context := card.get("max_model_len")) is None:
        raise TallyError(f"--name must be a language model, got {card['id']}.")
    window = arguments.window or context
    stride = arguments.stride or window // 2
    if window > context:
        raise TallyError(f"--window must be at most {context}, the model's context, got {window}.")
    if stride >= window:
        raise TallyError(
            f"--stride must be at most {window - 1}, so that a token precedes each one that is scored, got {stride}."
        )
    return window, stride


def _row(score: Score) -> dict[str, Any]:
    return {name: getattr(score, name) for name in ("name", *_COLUMNS)}


def _table(scores: list[Score]) -> Table:
    figures = (Column(name.replace("_", " "), justify="right", no_wrap=True) for name in _COLUMNS)
    table = Table(Column("text", overflow="fold"), *figures, box=None, pad_edge=False)
    for row in map(_row, scores):
        cells = ("-" if row[name] is None else format(row[name], form) for name, form in _COLUMNS.items())
        table.add_row(Plain(row["name"]), *cells)
    return table
