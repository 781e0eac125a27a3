"""`tally bench` counts rightly. How fast anything is belongs to `make bench`."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from triton_tally.bench import load
from triton_tally.cli import main


@pytest.mark.parametrize("protocol", ["grpc", "http", "gateway"])
def test_bench_counts_what_the_server_counts(replay, tmp_path, protocol):
    replay.wait_until_idle()
    before = replay.metrics()["tally_generation_tokens_total"]
    flags = ["--concurrency", "1", "4", "--max-tokens=20", "--repeats=2", f"--output={tmp_path}"]
    route = {
        "grpc": [f"--url={replay.grpc}"],
        "http": [f"--url={replay.grpc}", f"--http-url={replay.http}"],
        "gateway": [f"--gateway-url={replay.openai}/v1"],
    }
    assert main(["bench", *flags, *route[protocol]]) == 0
    runs = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert {n: [run["tokens"] for run in repeats] for n, repeats in runs.items()} == {"1": [20, 20], "4": [80, 80]}
    assert replay.metrics()["tally_generation_tokens_total"] - before == 3 * (20 + 80)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_first_tokens_and_gaps_are_those_of_each_stream(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now, process_time=lambda: 0)
    monkeypatch.setattr(load, "time", clock)

    async def transport(inputs):
        for count, milliseconds in enumerate(inputs["waits"], 1):
            clock.now += milliseconds / 1000
            yield count

    found = asyncio.run(load.measure(transport, [{"waits": [100, 10, 10]}, {"waits": [300, 110]}], 1))
    figures = found.first_token_ms, found.first_token_p99_ms, found.gap_median_ms, found.gap_p99_ms
    assert figures == pytest.approx((200, 298, 10, 108))


def bench_a_gateway(last_events, *flags):
    """Gives the exit status. The gateway wants the key `secret`, and sends two tokens before these events."""

    async def answer(request):
        if request.headers.get("Authorization") != "Bearer secret":
            return web.Response(status=401, text="no such key")
        if request.method == "GET":
            return web.json_response({"id": "model"})
        events = ['{"choices":[{"finish_reason":null}]}'] * 2 + last_events
        return web.Response(text="".join(f"data: {event}\n\n" for event in events))

    async def run():
        app = web.Application()
        app.router.add_route("*", "/v1/{path:.*}", answer)
        async with Server(app) as server:
            sizes = ["--concurrency=1", "--repeats=1"]
            return await asyncio.to_thread(main, ["bench", f"--gateway-url={server.make_url('/')}", *sizes, *flags])

    return asyncio.run(run())


def test_the_usage_chunk_makes_no_gap(tmp_path):
    ending = ['{"choices":[{"finish_reason":"length"}]}', '{"choices":[],"usage":{"completion_tokens":3}}', "[DONE]"]
    assert bench_a_gateway(ending, "--api-key=secret", f"--output={tmp_path}") == 0
    (run,) = json.loads((tmp_path / "bench.json").read_text())["runs"]["1"]
    assert (run["tokens"], run["responses"]) == (3, 3)


@pytest.mark.parametrize(("key", "message"), [("wrong", "401: no such key"), ("secret", "engine failed")])
def test_a_refusal_or_a_failed_stream_gives_no_figures(tmp_path, capsys, key, message):
    failure = '{"error":{"message":"engine failed"},"usage":{"completion_tokens":2}}'
    assert bench_a_gateway([failure], f"--api-key={key}", f"--output={tmp_path}") == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
