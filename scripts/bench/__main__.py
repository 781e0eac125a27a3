import argparse
import asyncio
import shutil
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

from scripts.bench import (
    accounts,
    adapters,
    against_llama_cpp,
    against_llama_server,
    apis,
    building,
    channel,
    costs,
    cpu,
    fairness,
    gpu_path,
    gpu_scoring,
    images,
    ledger,
    models,
    overheads,
    pipeline,
    reproducible,
    scoring,
    speculation,
)
from scripts.bench.report import write_report
from scripts.bench.results import Results

PARTS: dict[str, Callable[[Results], Coroutine[None, None, None]]] = {
    "pipeline": pipeline.run,
    "channel": channel.run,
    "apis": apis.run,
    "costs": costs.run,
    "fairness": fairness.run,
    "accounts": accounts.run,
    "ledger": ledger.run,
    "reports": ledger.run_reports,
    "cpu": cpu.run,
    "overheads": overheads.run,
    "building": building.run,
    "llama.cpp": against_llama_cpp.run,
    "llama-server": against_llama_server.run,
    "speculation": speculation.run,
    "scoring": scoring.run,
    "images": images.run,
    "reproducible": reproducible.run,
    "models": models.run,
    "adapters": adapters.run,
    "gpu-path": gpu_path.run,
    "gpu-scoring": gpu_scoring.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Measure the performance targets.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N", help="(%(default)s)")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="DIR", help="(%(default)s)")
    parser.add_argument("--rows", nargs="+", choices=channel.ROWS, default=list(channel.ROWS), help="of `channel`")
    parser.add_argument("--inputs", nargs="+", choices=accounts.ROWS, default=list(accounts.ROWS), help="of `accounts`")
    parser.add_argument("--no-release", action="store_true", help="`channel` and `llama-server` leave out the release")
    arguments = parser.parse_args()
    if "llama-server" in arguments.only and not shutil.which("llama-server"):
        parser.error("llama-server is not on PATH: install conda-forge's llama.cpp, or choose other parts with --only")
    results = Results(arguments.repeats, arguments.output, with_release=not arguments.no_release)
    parts = PARTS | {"channel": partial(channel.run, rows=arguments.rows)}
    parts["accounts"] = partial(accounts.run, rows=arguments.inputs)
    for part in arguments.only:
        asyncio.run(parts[part](results))
    print(write_report(results.figures, arguments.output))
    print(f"Wrote targets.json, targets.md and targets.png in {arguments.output}")


main()
