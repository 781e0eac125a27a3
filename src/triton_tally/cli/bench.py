"""`tally bench`."""

import argparse
import asyncio
import dataclasses
import json
from contextlib import aclosing
from pathlib import Path
from statistics import median

import aiohttp
from matplotlib.figure import Figure
from msgspec.structs import asdict
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from triton_tally.bench.load import Inputs, http_session, measure, over_grpc, over_http, random_prompt
from triton_tally.cli.options import add_name, add_number, add_url
from triton_tally.gateway.upstream.client import Client
from triton_tally.gateway.upstream.discovery import pointed_at
from triton_tally.protocol.description import ServerDescription
from triton_tally.runtime.errors import TallyError

_WORKLOAD = ("prompt_tokens", "max_tokens", "repeats", "logprobs", "top_logprobs")
_FIGURES = {"tokens_per_second": "tokens/s", "first_token_ms": "first token, ms", "gap_p99_ms": "p99 gap, ms"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_name(parser)
    parser.add_argument("--http-url", metavar="URL", help="send the load to Triton's HTTP port instead")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8], metavar="N", help="(1 8)")
    add_number(parser, "--prompt-tokens", "in each request", 128)
    add_number(parser, "--max-tokens", "in each answer", 64)
    parser.add_argument("--top-logprobs", type=int, default=0, metavar="K", help="(%(default)s)")
    parser.add_argument("--logprobs", action=argparse.BooleanOptionalAction, default=True)
    add_number(parser, "--repeats", "after one warm-up", 3)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="DIR", help="(%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    if (least := min(arguments.concurrency)) < 1:
        raise TallyError(f"--concurrency must be at least 1, got {least}.")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        server, runs = asyncio.run(_sweep(arguments))
    except (OSError, aiohttp.ClientError) as error:
        raise TallyError(f"The benchmark failed: {error}") from None
    name = arguments.name or server.model
    title = f"{name} on {server.engine}, {arguments.prompt_tokens} + {arguments.max_tokens} tokens"
    _show(title, runs)
    workload = {name: getattr(arguments, name) for name in _WORKLOAD}
    data, picture = arguments.output / "bench.json", arguments.output / "bench.png"
    data.write_text(json.dumps({"server": asdict(server), "workload": workload, "runs": runs}, indent=1))
    _plot(title, runs).savefig(picture, dpi=110)
    print(f"Wrote {data} and {picture}")
    return 0


async def _sweep(arguments: argparse.Namespace) -> tuple[ServerDescription, dict[int, list[dict[str, float]]]]:
    def request() -> Inputs:
        return {
            "prompt_token_ids": random_prompt(arguments.prompt_tokens),
            "max_tokens": arguments.max_tokens,
            "ignore_eos": True,
            "return_log_probs": arguments.logprobs,
            "num_top_log_probs": arguments.top_logprobs,
        }

    runs: dict[int, list[dict[str, float]]] = {n: [] for n in sorted(arguments.concurrency)}
    rounds = [(n, repeat) for n in runs for repeat in range(arguments.repeats + 1)]
    async with aclosing(Client(arguments.url)) as connection, http_session() as session:
        client = await pointed_at(connection, arguments.name)
        server = await client.describe()
        transport = over_grpc(client)
        if arguments.http_url:
            transport = over_http(session, arguments.http_url.rstrip("/"), client.model, client.adapter)
        for n, repeat in tqdm(rounds, "Measuring", disable=None):
            measurement = await measure(transport, [request() for _ in range(n)], n)
            if repeat:
                runs[n].append(dataclasses.asdict(measurement))
    return server, runs


def _show(title: str, runs: dict[int, list[dict[str, float]]]) -> None:
    print(f"{title}: median (lowest to highest)")
    table = Table("requests", *_FIGURES.values(), "client's cores", box=None)
    for n, repeats in runs.items():
        columns = ([run[name] for run in repeats] for name in _FIGURES)
        cells = [f"{median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})" for values in columns]
        table.add_row(str(n), *cells, f"{median(run['client_cores'] for run in repeats):.2f}")
    Console().print(table)


def _plot(title: str, runs: dict[int, list[dict[str, float]]]) -> Figure:
    """A panel for each figure, with the median and the range of the repeats."""
    figure = Figure(figsize=(4 * len(_FIGURES), 3.4), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, len(_FIGURES)), _FIGURES.items(), strict=True):
        values = [[run[name] for run in repeats] for repeats in runs.values()]
        axes.plot(list(runs), list(map(median, values)), marker="o")
        axes.fill_between(list(runs), list(map(min, values)), list(map(max, values)), alpha=0.2)
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(runs), list(map(str, runs)))
        axes.set(xlabel="concurrent requests", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.suptitle(title, parse_math=False)
    return figure
