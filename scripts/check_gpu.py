"""`make test-gpu`: check our reading of the installed TensorRT-LLM, then the contract, then the speed."""

import argparse
import asyncio
import dataclasses
import json
import re
import sys
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from scripts.gpu_report import Report
from testbed.serving import DIRECT, TALLY, LocalServer, free_ports, wait_for
from triton_tally.bench.load import Inputs, Transport, events, http_session, measure, random_prompt
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.engines.registry import choose_engine
from triton_tally.engines.trtllm.library import FINDINGS
from triton_tally.runtime.errors import TallyError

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
    report = Report()
    try:
        if arguments.only != "bench":
            _test(report)
        if arguments.only != "tests":
            _compare(report, arguments.model, arguments.concurrency, arguments.output)
    finally:
        report.write(path := arguments.output / "report.txt")
        print(f"\n{'Failed: ' + ', '.join(report.failed) if report.failed else 'Every step passed'}.")
        print(f"Wrote {path}, which you can attach to a bug report.")
    return bool(report.failed)


def _test(report: Report) -> None:
    """A process for each file, which gives the GPU back. A failure in one still leaves the others worth reading."""
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=native", "-k", "installed", f"--timeout={_START_SECONDS}"]
    for path in _TESTS:
        with report.step(path):
            report.run(path, [*pytest, path])


def _compare(report: Report, model: str, concurrency: list[int], output: Path) -> None:
    """One server at a time, since each takes the whole GPU."""
    runs: dict[str, Runs] = {}
    with tempfile.TemporaryDirectory() as folder:
        with report.step("Tally's benchmark"), _tally_serve(report, model, Path(folder)) as server:
            for name, flag in (("tally", "--no-logprobs"), ("tally-logprobs", "--logprobs")):
                sizes = [f"--prompt-tokens={_PROMPT_TOKENS}", f"--max-tokens={_MAX_TOKENS}", f"--repeats={_REPEATS}"]
                bench = ["bench", f"--url={server.grpc}", flag, *sizes, "--concurrency", *map(str, concurrency)]
                report.run(f"tally bench {flag}", [*TALLY, *bench, f"--output={output / name}"])
                runs[name] = json.loads((output / name / "bench.json").read_text())["runs"]
        with report.step("trtllm-serve's benchmark"), _trtllm_serve(report, model, Path(folder)) as url:
            runs["trtllm-serve"] = asyncio.run(_sweep(url, model, concurrency))
    if runs:
        output.mkdir(parents=True, exist_ok=True)
        (output / "comparison.json").write_text(json.dumps(runs, indent=1))
        print(table := _speeds(model, runs, concurrency))
        report.add("Benchmark", table)


def _speeds(model: str, runs: dict[str, Runs], concurrency: list[int]) -> str:
    lines = [f"{model}, {_PROMPT_TOKENS} + {_MAX_TOKENS} tokens: median tokens/s, and the share of trtllm-serve's"]
    for n in map(str, concurrency):
        speeds = {name: median(run["tokens_per_second"] for run in sides[n]) for name, sides in runs.items()}
        theirs = speeds.get("trtllm-serve")
        cells = (
            f"{name} {speed:,.0f}" + (f" ({speed / theirs:.0%})" if theirs else "") for name, speed in speeds.items()
        )
        lines.append(f"{n:>4} requests: {', '.join(cells)}")
    return "\n".join(lines)


@contextmanager
def _tally_serve(report: Report, model: str, folder: Path) -> Iterator[LocalServer]:
    build = ["build-engine", "--engine=trtllm", "--backend=pytorch", f"--model={model}", f"--output={folder}/engine"]
    report.run("tally build-engine", [*TALLY, *build])
    server = LocalServer("--engine-dir", folder / "engine", "--no-request-log", gateway=False)
    try:
        wait_for(lambda: "Tally is ready" in server.log or server.process.poll() is not None, _START_SECONDS)
        if server.process.poll() is not None:
            print(server.log, file=sys.stderr)
            raise TallyError("tally serve did not start, and its output says why.")
        yield server
    finally:
        findings = [line for line in server.log.splitlines() if FINDINGS in line]
        report.add("Start-up check", "\n".join(findings) or "It did not finish.")
        report.add("Output: tally serve", server.log)
        server.stop()


@contextmanager
def _trtllm_serve(report: Report, model: str, folder: Path) -> Iterator[str]:
    """With the batch size and the CUDA graphs that Tally starts the library with."""
    (port,) = free_ports(1)
    url, options = f"http://127.0.0.1:{port}", folder / "options.yaml"
    options.write_text("cuda_graph_config: {enable_padding: true, max_batch_size: 256}\n")
    flags = ["--host=127.0.0.1", f"--port={port}", "--max_batch_size=256", f"--extra_llm_api_options={options}"]
    with report.running("trtllm-serve", ["trtllm-serve", model, *flags]) as server:
        wait_for(lambda: server.ending() or _is_healthy(url), _START_SECONDS)
        if ending := server.ending():
            raise TallyError(f"trtllm-serve {ending}, and its output says why.")
        yield url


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
