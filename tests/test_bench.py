"""`tally bench` counts rightly. How fast anything is belongs to `make bench`."""

import json

import pytest

from triton_tally.cli import main


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_bench_counts_what_the_server_counts(replay, tmp_path, protocol):
    replay.wait_until_idle()
    before = replay.metrics()["tally_generation_tokens_total"]
    flags = ["--url", replay.grpc, "--concurrency", "1", "4", "--max-tokens=20", "--repeats=2", f"--output={tmp_path}"]
    assert main(["bench", *flags, *([f"--http-url={replay.http}"] if protocol == "http" else [])]) == 0
    runs = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert {n: [run["tokens"] for run in repeats] for n, repeats in runs.items()} == {"1": [20, 20], "4": [80, 80]}
    assert replay.metrics()["tally_generation_tokens_total"] - before == 3 * (20 + 80)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
