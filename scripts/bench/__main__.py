import argparse
import asyncio
from pathlib import Path

from scripts.bench import (
    adapters,
    against_llama_cpp,
    apis,
    building,
    costs,
    cpu,
    fairness,
    gpu_path,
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

PARTS = {
    "pipeline": pipeline.run,
    "apis": apis.run,
    "costs": costs.run,
    "fairness": fairness.run,
    "ledger": ledger.run,
    "reports": ledger.run_reports,
    "cpu": cpu.run,
    "overheads": overheads.run,
    "building": building.run,
    "llama.cpp": against_llama_cpp.run,
    "speculation": speculation.run,
    "scoring": scoring.run,
    "reproducible": reproducible.run,
    "models": models.run,
    "adapters": adapters.run,
    "gpu-path": gpu_path.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Measure the performance targets.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N", help="(%(default)s)")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="DIR", help="(%(default)s)")
    arguments = parser.parse_args()
    results = Results(arguments.repeats, arguments.output)
    for part in arguments.only:
        asyncio.run(PARTS[part](results))
    print(write_report(results.figures, arguments.output))
    print(f"Wrote targets.json, targets.md and targets.png in {arguments.output}")


main()
