"""Builds that fail, and directories that are damaged."""

import errno
import json
import os
import re
import resource
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import ROOT, SMOL, TALLY, Server, serve_in_process, wait_for
from tests.operations.support import build_replay
from triton_tally.engines.replay import build as replay_build
from triton_tally.runtime import atomic
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir, default_path
from triton_tally.triton.stub import engine_directory


@pytest.fixture
def directory(small_model, tmp_path):
    return build_replay(small_model, tmp_path / "engine", max_seq_len=100).path


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.endswith(".lock"))


def test_each_model_and_engine_has_its_own_directory(tmp_path):
    paths = {default_path(m, e) for m in ("a/gpt2", "b/gpt2", str(tmp_path)) for e in ("openvino", "trtllm")}
    assert len(paths) == 6


def test_a_model_that_cannot_be_found_is_one_message_and_leaves_nothing(tmp_path):
    server = Server("--engine=replay", "--model=./no such folder", env={"TALLY_HOME": str(tmp_path)})
    assert server.process.wait(120) == 1
    assert server.log.splitlines()[-1].startswith("tally: Cannot find the model ./no such folder")
    assert "Traceback" not in server.log
    assert not (tmp_path / "engines").exists()


@pytest.mark.cpu
def test_a_model_that_cannot_be_exported_is_one_message_and_leaves_nothing(tiny_model, tmp_path, build_command, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"not weights")
    assert build_command("--engine=openvino", "--model", model, "--output", tmp_path / "engine") == 1
    said = capsys.readouterr().err
    assert said.splitlines()[-1].startswith("tally: ") and "Traceback" not in said
    assert visible(tmp_path) == ["model"]


def test_a_models_own_code_runs_only_when_asked_for(tiny_model, tmp_path, build_command, monkeypatch):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Own"},
    }
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(LlamaConfig):\n    model_type = 'own'\n"
    )
    with pytest.raises(TallyError, match=r"needs to run its own Python code.*--trust-remote-code"):
        build_replay(model, tmp_path / "engine")
    assert not (tmp_path / "ran").exists()
    flags = ["--engine=replay", "--model", model, "--output", tmp_path / "engine", "--trust-remote-code"]
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    assert build_command(*flags) == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_failed_builds_do_no_harm_to_the_directory(directory):
    command = [*TALLY, "build-engine", "--engine=replay", "--output", directory]
    staging = directory.with_name(".engine.building")
    killed = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    while not staging.exists():
        assert killed.poll() is None
    killed.send_signal(signal.SIGKILL)
    killed.wait()
    assert EngineDir.open(directory).manifest.context_length == 100

    # The limit on a file's size fails a write halfway, as a full disk does.
    full = subprocess.run(
        command,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 1
    assert os.strerror(errno.EFBIG) in full.stderr.splitlines()[-1]
    assert EngineDir.open(directory).manifest.context_length == 100
    assert visible(directory.parent) == ["engine"]


def test_a_server_that_starts_during_a_build_waits_for_it_and_holds_the_new_directory(
    small_model, directory, monkeypatch, caplog
):
    original, starts = replay_build.build, []

    def while_a_server_starts(job):
        starts.append(pool.submit(engine_directory, Settings(engine_dir=str(directory))))
        wait_for(lambda: "Waiting for the build" in caplog.text or starts[0].done())
        return original(job)

    monkeypatch.setattr(replay_build, "build", while_a_server_starts)
    with ThreadPoolExecutor(1) as pool:
        build_replay(small_model, directory, max_seq_len=200)
    assert starts[0].result().manifest.context_length == 200
    with pytest.raises(TallyError, match=r"is being served: stop its server first, or build .* with --output"):
        build_replay(small_model, directory, max_seq_len=300)
    assert EngineDir.open(directory).manifest.context_length == 200


def test_two_builds_at_once_take_turns(small_model, directory, monkeypatch):
    original, inside = replay_build.build, []

    def watched(job):
        inside.append(job)
        (job.target / f"weights-{job.context_length}").touch()
        assert len(inside) == 1
        inside.pop()
        return original(job)

    monkeypatch.setattr(replay_build, "build", watched)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda length: build_replay(small_model, directory, max_seq_len=length), (10, 20, 30)))
    length = EngineDir.open(directory).manifest.context_length
    assert visible(directory) == ["manifest.json", "tokenizer", f"weights-{length}"]


def test_a_file_system_that_cannot_swap_directories(small_model, directory, monkeypatch):
    monkeypatch.setattr(atomic, "_RENAME_EXCHANGE", 1 << 20)
    assert build_replay(small_model, directory, max_seq_len=7).manifest.context_length == 7
    assert visible(directory.parent) == ["engine"]


def test_a_build_never_replaces_other_files(small_model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TallyError, match="something other than an engine directory"):
        build_replay(small_model, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("manifest.json", lambda data: data[:50], "is damaged"),
        ("manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2.*upgrade Tally"),
        ("tokenizer/tokenizer.json", lambda data: data[:50], "has 50 bytes instead of"),
        ("tokenizer/tokenizer.json", lambda data: bytes(len(data)), "is damaged"),
    ],
)
def test_a_damaged_or_newer_directory_says_what_to_do(small_model, directory, name, change, words):
    (directory / name).write_bytes(change((directory / name).read_bytes()))
    server = Server("--engine-dir", directory, gateway=False)
    assert server.process.wait(60) == 1
    assert server.log.count("\n") == 1
    assert re.search(f"{words}.*tally build-engine", server.log)
    assert build_replay(small_model, directory).manifest.context_length == 8192


def test_format_1_still_opens(tmp_path):
    """The stored manifest is never edited: users have directories like it."""
    directory = build_replay(SMOL, tmp_path / "engine").path
    shutil.copy(ROOT / "tests" / "operations" / "manifest-format-1.json", directory / "manifest.json")
    with serve_in_process(directory, gateway=False) as server:
        answer = server.generate(messages=[{"role": "user", "content": "one two"}])
    assert (answer.text, answer.last("input_token_len"), answer.last("output_token_len")) == ("one two", 3, 3)
