"""The sampler's work on the device does not grow with the batch. These are counts, and nothing is timed."""

import json
import subprocess
import sys

import pytest

from scripts.bench import gpu_scoring
from scripts.bench.gpu_path import VOCAB_SIZE
from testbed.standin import VARIANTS
from tests.harness import ROOT
from triton_tally.engines.trtllm.worker.prompts import scoring_bytes


@pytest.mark.slow
def test_a_batch_of_256_takes_the_operations_of_one_request_and_one_wait(tmp_path):
    command = [sys.executable, "-m", "scripts.bench", "--only", "gpu-path", "--output", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "gpu-path.json").read_text())
    assert [row["backend"] for row in rows] == [variant for variant in VARIANTS for _ in range(7)]
    for row in rows:
        assert row["ops_at_256"] == row["ops_at_1"] and row["waits_at_256"] == bool(row["ops_at_1"])
    assert all(row["ops_at_1"] for row in rows if row["request"] == "seeded")
    assert not any(row["ops_at_1"] for row in rows if row["request"] == "plain")


@pytest.mark.slow
def test_scoring_takes_the_same_memory_for_a_long_prompt_and_the_same_operations_for_many():
    assert 0 < gpu_scoring.peak_bytes(32_000) == gpu_scoring.peak_bytes(8_000) <= scoring_bytes(VOCAB_SIZE)
    assert 0 < gpu_scoring.operations(256) == gpu_scoring.operations(1)
