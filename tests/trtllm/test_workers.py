"""With MPI workers in processes of their own, through the `tally` command. Nothing may hang."""

import os
import signal
import subprocess
import sys

import pytest

from testbed import standin
from tests.harness import Refused, build, serve, wait_for
from tests.trtllm.support import PROMPT, TORCH
from triton_tally.engines.trtllm.processes import LlmProcesses
from triton_tally.runtime.child import is_alive

ENV = standin.environment(TORCH)
# The `tally` command, without its wait for the library to say why a worker died.
IMPATIENT_TALLY = """
import runpy
from triton_tally.engines.trtllm import processes
processes._CAUSE_SECONDS = 0
runpy.run_module("triton_tally", run_name="__main__", alter_sys=True)
"""


def is_mpich():
    """When a worker dies, MPICH's launcher kills the process group that spawned it, before Tally can say anything."""
    # The library that mpi4py loads brings its own launcher, which need not be the first `mpiexec` on PATH.
    ask = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor())"
    return b"MPICH" in subprocess.check_output([sys.executable, "-c", ask], env=os.environ | ENV)


def workers(server):
    found = [process for process in server.family() if is_alive(process)]
    return [p for p in found if "mpi4py.futures.server" in p.cmdline() and "python" in p.name()]


def test_a_worker_that_dies_while_it_starts_fails_the_build(byte_model, tmp_path):
    flags = ["--engine=trtllm", "--backend=tensorrt", "--model", byte_model, "--output", tmp_path / "engine"]
    command, env = [sys.executable, "-c", IMPATIENT_TALLY, "build-engine", *flags], ENV | {"STANDIN_FAULT": "worker"}
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=200, start_new_session=True
    )
    if is_mpich():
        assert done.returncode == -signal.SIGKILL
    else:
        assert done.returncode == 1 and "died while it started" in done.stderr
    assert not (tmp_path / "engine").exists()


@pytest.mark.slow
def test_a_compiled_engine_runs_in_a_worker_on_its_gpu_and_reports_cached_tokens(byte_model, reference, tmp_path):
    directory = build(byte_model, "trtllm", tmp_path / "engine", "--backend=tensorrt", env=ENV)
    with serve("--engine-dir", directory, "--gpus=1", env=ENV, gateway=False) as server:
        prompt, spawned = list(range(100, 170)), workers(server)
        assert spawned[0].environ()["CUDA_VISIBLE_DEVICES"] == "1"
        assert "MALLOC_MMAP_THRESHOLD_" in server.find("tritonserver").environ().keys() - spawned[0].environ().keys()
        answers = [server.generate(prompt_token_ids=prompt, max_tokens=3, return_log_probs=True) for _ in range(2)]
    assert [answer.last("cached_token_len") for answer in answers] == [0, 64]
    assert answers[1].ids == reference.greedy(prompt, 3)
    assert len(spawned) == 1 and not is_alive(spawned[0]) and server.process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("killed", "cause"), [(True, "died"), (False, "produced no token for 10 s")])
def test_a_killed_or_stuck_rank_fails_its_requests_and_leaves_no_worker(byte_model, tmp_path, killed, cause):
    directory = build(byte_model, "trtllm", tmp_path / "engine", "--tensor-parallel-size=2", env=ENV)
    with serve("--engine-dir", directory, "--engine-hang-seconds=10", env=ENV, gateway=False) as server:
        ranks = workers(server)
        assert len(ranks) == 2
        ranks[1].suspend()
        call = server.call(prompt_token_ids=PROMPT, max_tokens=5)
        if killed:
            wait_for(lambda: any(map(server.metrics().get, ("tally_requests_waiting", "tally_requests_running"))))
            ranks[1].kill()
        with pytest.raises(Refused):
            call.answer()
        wait_for(lambda: "restarting" in server.log)
        assert cause in server.log or (killed and is_mpich())
        wait_for(lambda: not any(map(is_alive, ranks)))


def test_a_workers_child_that_ends_is_no_worker_that_died():
    forking = "import os; os.fork() or (print(flush=True), input(), os._exit(0)); os.wait(); print(flush=True); input()"

    def construct():
        command = [sys.executable, "-c", forking, "mpi4py.futures.server"]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        worker.stdout.readline()
        return worker

    processes = LlmProcesses(construct)
    with processes.llm as worker:
        worker.stdin.write(b"\n")
        worker.stdout.readline()
        assert processes.failure() is None
        worker.kill()
    assert str(worker.pid) in processes.failure()
