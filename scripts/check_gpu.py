"""`make test-gpu`: check our reading of the installed TensorRT-LLM, then the contract, then the speed."""

import argparse
import asyncio
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from testbed.serving import DIRECT, TALLY, LocalServer, free_ports, wait_for
from triton_tally.bench.load import Inputs, Transport, events, http_session, measure, random_prompt
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.engines.registry import choose_engine
from triton_tally.runtime.child import Child

Runs = dict[str, list[dict[str, float]]]  # by concurrency, as in bench.json

_TESTS = ("tests/trtllm/test_standin.py", "tests/test_contract.py")
_PROMPT_TOKENS, _MAX_TOKENS, _REPEATS = 128, 128, 3
_START_SECONDS = 1800
_USAGE = re.compile(rb'"completion_tokens":\s*(\d+)')


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for the benchmark (%(default)s)")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 64, 256], metavar="N", help="(1 64 256)")
    parser.add_argument("--only", choices=["tests", "bench"])
    parser.add_argument("--output", type=Path, default=Path("results/gpu"), metavar="DIR", help="(%(default)s)")
    arguments = parser.parse_args()
    engine, reason = choose_engine()
    if engine != "trtllm":
        sys.exit(f"make test-gpu needs TensorRT-LLM and a GPU, but {reason}.")
    # A process for each file, which gives the GPU back. A failure in one still leaves the others worth reading.
    pytest = [sys.executable, "-m", "pytest", "-k", "installed", "--timeout", str(_START_SECONDS)]
    failed = [path for path in _TESTS if arguments.only != "bench" and subprocess.call([*pytest, path])]
    if arguments.only != "tests":
        _compare(arguments.model, arguments.concurrency, arguments.output)
    if failed:
        print(f"Tests failed in {' and '.join(failed)}: see above.", file=sys.stderr)
    return bool(failed)


def _compare(model: str, concurrency: list[int], output: Path) -> None:
    """One server at a time, since each takes the whole GPU."""
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        build = [
            "build-engine",
            "--engine=trtllm",
            "--backend=pytorch",
            f"--model={model}",
            f"--output={folder}/engine",
        ]
        subprocess.run([*TALLY, *build], check=True)
        with LocalServer("--engine-dir", f"{folder}/engine", gateway=False) as server:
            for name, flag in (("tally", "--no-logprobs"), ("tally-logprobs", "--logprobs")):
                sizes = [f"--prompt-tokens={_PROMPT_TOKENS}", f"--max-tokens={_MAX_TOKENS}", f"--repeats={_REPEATS}"]
                bench = ["bench", f"--url={server.grpc}", flag, *sizes, "--concurrency", *map(str, concurrency)]
                subprocess.run([*TALLY, *bench, f"--output={output / name}"], check=True)
                runs[name] = json.loads((output / name / "bench.json").read_text())["runs"]
        with _trtllm_serve(model, Path(folder)) as url:
            runs["trtllm-serve"] = asyncio.run(_sweep(url, model, concurrency))
    (output / "comparison.json").write_text(json.dumps(runs, indent=1))
    print(f"\nMedian tokens/s, and Tally's share of trtllm-serve's without logprobs. Wrote {output}/comparison.json")
    for n in map(str, concurrency):
        speeds = {name: median(run["tokens_per_second"] for run in sides[n]) for name, sides in runs.items()}
        cells = (f"{name} {speed:,.0f} ({speed / speeds['trtllm-serve']:.0%})" for name, speed in speeds.items())
        print(f"{n:>4} requests: {', '.join(cells)}")


@contextmanager
def _trtllm_serve(model: str, folder: Path) -> Iterator[str]:
    """With the batch size and the CUDA graphs that Tally starts the library with."""
    (port,) = free_ports(1)
    url, options = f"http://127.0.0.1:{port}", folder / "options.yaml"
    options.write_text("cuda_graph_config: {enable_padding: true, max_batch_size: 256}\n")
    flags = ["--host=127.0.0.1", f"--port={port}", "--max_batch_size=256", f"--extra_llm_api_options={options}"]
    server = Child(["trtllm-serve", model, *flags], os.environ)
    try:
        wait_for(lambda: server.ending() or _is_healthy(url), _START_SECONDS)
        if ending := server.ending():
            sys.exit(f"trtllm-serve {ending}, and says why above.")
        yield url
    finally:
        server.stop(30)


def _is_healthy(url: str) -> bool:
    try:
        with DIRECT.open(f"{url}/health", timeout=10):
            return True
    except OSError:
        return False


async def _sweep(url: str, model: str, concurrency: list[int]) -> Runs:
    """The workload of `tally bench`: greedy streams of a fixed length, after one round as a warm-up."""
    body = {"model": model, "max_tokens": _MAX_TOKENS, "temperature": 0, "ignore_eos": True}
    runs: Runs = {}
    async with http_session() as session:
        for n in concurrency:
            rounds = []
            for _ in range(1 + _REPEATS):
                requests = [body | {"prompt": random_prompt(_PROMPT_TOKENS)} for _ in range(n)]
                rounds.append(dataclasses.asdict(await measure(_over_completions(session, url), requests, n)))
            runs[str(n)] = rounds[1:]
    return runs


def _over_completions(session: aiohttp.ClientSession, url: str) -> Transport:
    async def stream(body: Inputs) -> AsyncGenerator[int, None]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with aclosing(events(session, f"{url}/v1/completions", body)) as received:
            async for event in received:
                if b"[DONE]" not in event:
                    yield int(usage[1]) if (usage := _USAGE.search(event)) else 0  # the last event has the count

    return stream


if __name__ == "__main__":
    sys.exit(main())
