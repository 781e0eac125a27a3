"""perf_analyzer and genai-perf, by the commands in the docs."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.perf_analyzer import export, launcher
from tests.clients.snippets import aimed_at, blocks
from tests.harness import ROOT, free_ports
from triton_tally.runtime.errors import TallyError

PERF = f"{sys.executable} -m scripts.perf"


@pytest.fixture(scope="module")
def shell(variables):
    launcher.command()  # installed here, because a client may reach no registry

    def shell(command, path=(), cwd=ROOT):
        # A `make test-clients ARGS=...` above would hand its variables down.
        env = variables | {"PATH": os.pathsep.join([*map(str, path), variables["PATH"]]), "MAKEFLAGS": ""}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
        with subprocess.Popen(command, shell=True, env=env, cwd=cwd, text=True, **options) as process:
            try:
                output, _ = process.communicate(timeout=240)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, output

    return shell


def test_make_perf(shell, smol):
    # `-o setup`: a test installs nothing into the environment that runs it.
    status, output = shell(aimed_at(smol, blocks("sh")["make perf"]).strip() + " -o setup")
    assert status == 0, output
    plot = Path(re.search("Plot: (.*)", output)[1])
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert re.findall(r"^\| +(\d+) \| +(\S+) \|", output, re.M) == [("1", "32/0/8"), ("4", "32/0/8")]
    assert [point["requests"] for point in json.loads(plot.with_name("points.json").read_text())] == [2, 8]
    shutil.rmtree(plot.parent)


def test_failed_requests_fail_the_run(shell, failing, tmp_path):
    status, output = shell(
        f"{PERF} --url {failing.grpc} --concurrency 2 --rounds 1 --output-tokens 900 --output {tmp_path}"
    )
    assert status == 1
    assert re.search("perf_analyzer failed at concurrency 2.*deadline", output, re.S), output


def test_lengths_beyond_the_context_are_refused(shell, smol):
    status, output = shell(f"{PERF} --url {smol.grpc} --prompt-tokens 8190 --output-tokens 3")
    assert (status, output.strip()[-14:]) == (1, "8192, got 8193")


def test_no_server_is_one_line(shell):
    status, output = shell(f"{PERF} --url 127.0.0.1:{free_ports(1)[0]}")
    assert status == 1
    assert re.fullmatch(r"make perf: Triton at \S+ is not available.*\n", output)


def test_the_launcher_passes_over_itself_to_the_one_on_path(shell, tmp_path):
    (tmp_path / "perf_analyzer").write_text('#!/bin/sh\necho "theirs: $2"; exit 3')
    (tmp_path / "perf_analyzer").chmod(0o755)
    assert shell("perf_analyzer -m 'a b'", [ROOT / "scripts", tmp_path], tmp_path) == (3, "theirs: a b\n")


def test_genai_perf(shell, smol, current, tmp_path):
    command = aimed_at(smol, blocks("sh")["genai-perf"])
    status, output = shell(command, [ROOT / "scripts", current.folder / "bin"], tmp_path)
    assert status == 0, output
    (profile,) = tmp_path.rglob("profile_export.json")
    point = export.read(json.loads(profile.read_text()), 10)
    assert (point.requests, point.output_tokens) == (10, 8)
    summary = json.loads(profile.with_name("profile_export_genai_perf.json").read_text())
    assert summary["request_count"]["avg"] == 10
    assert summary["output_sequence_length"]["avg"] == pytest.approx(8, abs=1)


def recorded(start, *responses, finish="length"):
    """A request in an export, from times in ms and running totals."""
    outputs = [{"input_token_len": 6, "cached_token_len": 2, "output_token_len": n} for _, n in responses]
    outputs[-1]["finish_reason"] = finish
    stamps = [1_800_000_000 * 10**9 + ms * 10**6 for ms in (start, *(ms for ms, _ in responses))]
    return {"timestamp": stamps[0], "response_timestamps": stamps[1:], "response_outputs": outputs}


def exported(*requests):
    return {"experiments": [{"experiment": {"value": 2}, "requests": list(requests)}]}


def test_figures_count_tokens_not_responses():
    point = export.read(exported(recorded(0, (10, 1), (100, 10)), recorded(100, (130, 4), (250, 10))), 2)
    assert (point.tokens_per_second, point.requests_per_second) == (80, 8)
    assert (point.first_token_ms.p50, point.per_token_ms.p50, point.request_ms.p50) == (20, 15, 125)


def test_an_unfinished_request_is_a_failure():
    with pytest.raises(TallyError, match="1 of 2 requests failed"):
        export.read(exported(recorded(0, (10, 9)), recorded(0, (10, 1), finish="")), 2)
