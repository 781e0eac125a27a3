"""Runs perf_analyzer against a running server's `ensemble`, streaming, over a sweep of concurrencies."""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from scripts.perf import report, workload
from testbed.environments import ROOT
from testbed.perf_analyzer import export, launcher
from triton_tally.cli.options import add_url
from triton_tally.runtime.errors import TallyError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def sweep(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make perf", description=__doc__)
    add_url(parser)
    parser.add_argument(
        "--concurrency", type=sweep, default="1,2,4,8,16", metavar="N,N", help="streams at once (%(default)s)"
    )
    for flag, default, meaning in [
        ("--prompt-tokens", 128, "length of each prompt"),
        ("--output-tokens", 64, "length of each output"),
        ("--rounds", 4, "requests for each stream"),
        ("--timeout", 1800, "seconds that one concurrency may take"),
    ]:
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} ({default})")
    parser.add_argument("--output", type=Path, metavar="DIR", help="(results/perf/DATE-TIME)")
    return parser.parse_args()


def measure(
    program: list[str], load: workload.Workload, streams: int, folder: Path, arguments: argparse.Namespace
) -> export.Point:
    """One run of perf_analyzer. Its own sweep would send the same prompts at every concurrency."""
    requests = streams * arguments.rounds
    data, profile, log = (folder / f"{streams}-{name}" for name in ("input.json", "export.json", "log.txt"))
    data.write_text(json.dumps(load.data(requests)))
    profile.unlink(missing_ok=True)
    command = [
        *program,
        *("-m", load.model, "-u", arguments.url, "-i", "grpc", "--async", "--streaming"),
        *("--concurrency-range", str(streams), "--request-count", str(requests)),
        *("--input-data", str(data), "--profile-export-file", str(profile)),
    ]
    try:
        with log.open("w") as output:
            subprocess.run(command, stdout=output, stderr=output, timeout=arguments.timeout, check=True)
        return export.read(json.loads(profile.read_text()), requests)
    except subprocess.TimeoutExpired:
        cause = f"it ran past --timeout, {arguments.timeout} s"
    except (subprocess.CalledProcessError, FileNotFoundError):
        cause = "\n".join(log.read_text(errors="replace").strip().splitlines()[-5:])
    except TallyError as error:
        cause = str(error)
    raise TallyError(f"perf_analyzer failed at concurrency {streams} (see {log}): {cause}")


def run(arguments: argparse.Namespace) -> None:
    load = asyncio.run(workload.fit(arguments.url, arguments.prompt_tokens, arguments.output_tokens))
    program = launcher.command()
    folder = arguments.output or ROOT / "results" / "perf" / time.strftime("%Y%m%d-%H%M%S")
    folder.mkdir(parents=True, exist_ok=True)
    points = []
    for streams in arguments.concurrency:
        print(f"Concurrency {streams}: {streams * arguments.rounds} requests", file=sys.stderr, flush=True)
        points.append(measure(program, load, streams, folder, arguments))
    title = (
        f"{load.server.model} on {load.server.engine}: "
        f"{points[0].prompt_tokens:.0f} tokens in, {points[0].output_tokens:.0f} out"
    )
    summary = f"{title}\n\n{report.table(points)}\n"
    (folder / "table.md").write_text(summary)
    (folder / "points.json").write_text(json.dumps(list(map(asdict, points)), indent=1))
    report.plot(points, title, folder / "plot.png")
    print(f"\n{summary}\nPlot: {folder / 'plot.png'}")


if __name__ == "__main__":
    try:
        run(parse())
    except asyncio.TimeoutError:
        sys.exit("make perf: the server did not answer.")
    except (TallyError, OSError) as error:
        sys.exit(f"make perf: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
