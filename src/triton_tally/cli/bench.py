"""`tally bench`."""

import argparse
import asyncio
import dataclasses
import json
from contextlib import aclosing
from pathlib import Path
from statistics import median

import aiohttp
from msgspec.structs import asdict
from rich.console import Console
from rich.progress import track
from rich.table import Table

from triton_tally.bench.load import Inputs, http_session, measure, over_grpc, over_http, random_prompt
from triton_tally.bench.plot import plot_sweep
from triton_tally.cli.options import add_name, add_url
from triton_tally.gateway.upstream.client import Client
from triton_tally.gateway.upstream.discovery import pointed_at
from triton_tally.protocol.description import ServerDescription
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import flag

_FIGURES = {"tokens_per_second": "tokens/s", "first_token_ms": "first token, ms", "gap_p99_ms": "p99 gap, ms"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_name(parser)
    parser.add_argument("--http-url", metavar="URL", help="send the load to Triton's HTTP port instead")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8], metavar="N", help="(1 8)")
    parser.add_argument("--prompt-tokens", type=int, default=128, metavar="N", help="(%(default)s)")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="(%(default)s)")
    parser.add_argument("--top-logprobs", type=int, default=0, metavar="K", help="(%(default)s)")
    parser.add_argument("--logprobs", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="after one warm-up (%(default)s)")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="DIR", help="(%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    sizes = {name: getattr(arguments, name) for name in ("prompt_tokens", "max_tokens", "repeats")}
    for name, size in (sizes | {"concurrency": min(arguments.concurrency)}).items():
        if size < 1:
            raise TallyError(f"{flag(name)} must be at least 1, got {size}.")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        server, runs = asyncio.run(_sweep(arguments))
    except (OSError, aiohttp.ClientError) as error:
        raise TallyError(f"The benchmark failed: {error}") from None
    name = arguments.name or server.model
    title = f"{name} on {server.engine}, {arguments.prompt_tokens} + {arguments.max_tokens} tokens"
    _show(title, runs)
    workload = sizes | {"logprobs": arguments.logprobs, "top_logprobs": arguments.top_logprobs}
    data, picture = arguments.output / "bench.json", arguments.output / "bench.png"
    data.write_text(json.dumps({"server": asdict(server), "workload": workload, "runs": runs}, indent=1))
    panels = {label: [[run[name] for run in repeats] for repeats in runs.values()] for name, label in _FIGURES.items()}
    plot_sweep(picture, title, list(runs), panels)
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
        for n, repeat in track(rounds, "Measuring", console=Console(stderr=True), refresh_per_second=1):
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
