"""`tally engines list` and `tally engines remove`."""

import shutil

import pytest

from tests.harness import ROOT
from triton_tally.cli import main
from triton_tally.runtime import atomic
from triton_tally.store.directory import current_link, default_path, last_built_link
from triton_tally.store.locks import write_lock

MODEL = "/models/digits"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TALLY_HOME", str(tmp_path / "home"))


def add(engine="replay", quantization=None):
    return shutil.copytree(
        ROOT / "tests" / "operations" / "format-1" / "engine", default_path(MODEL, engine, quantization)
    )


def test_list_shows_whole_and_damaged_directories(capsys):
    assert main(["engines", "list"]) == 0
    assert "There are no engine directories" in capsys.readouterr().out
    atomic.point(last_built_link(), whole := add())
    (add("openvino") / "manifest.json").write_text("{")
    assert main(["engines", "list"]) == 0
    _, damaged, row = capsys.readouterr().out.splitlines()
    assert damaged.startswith("(damaged")
    assert row.split()[:4] == [MODEL, "replay", "float32", "64"] and row.endswith(f"{whole} (built last)")


def test_remove_takes_one_directory_and_the_links_to_it(capsys):
    first, second = add(), add("openvino")
    for link in (current_link(), last_built_link()):
        atomic.point(link, first)
    assert main(["engines", "remove", MODEL]) == 1
    assert "openvino and replay: say which" in capsys.readouterr().err
    assert main(["engines", "remove", MODEL, "--engine=replay"]) == 0
    assert second.exists() and not (first.exists() or current_link().is_symlink() or last_built_link().is_symlink())
    assert main(["engines", "remove", str(second)]) == 0
    assert not second.exists()


def test_remove_finds_a_quantized_build_and_asks_which_if_there_is_an_exact_one_too(capsys):
    exact, quantized = add("openvino"), add("openvino", "INT8")
    assert main(["engines", "remove", MODEL, "--engine=openvino"]) == 1
    assert f"give the directory to remove, {exact} or {quantized}." in capsys.readouterr().err
    assert main(["engines", "remove", str(exact)]) == 0 and quantized.exists()
    assert main(["engines", "remove", MODEL]) == 0 and not quantized.exists()


def test_remove_leaves_alone_what_is_not_its_own_or_is_being_built(tmp_path, capsys):
    directory = add()
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["engines", "remove", MODEL, str(tmp_path)]) == 1
    assert main(["engines", "remove", "/models/digit"]) == 1
    assert f"Did you mean {MODEL}?" in capsys.readouterr().err
    with write_lock(directory):
        assert main(["engines", "remove", MODEL]) == 1
    assert "is being built" in capsys.readouterr().err
    assert (tmp_path / "notes.txt").exists() and (directory / "manifest.json").exists()
