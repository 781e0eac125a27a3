import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed import environments


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "ROOT", tmp_path)


def names(folder):
    return [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]


def test_callers_at_once_share_one_installation():
    made = []

    def make(folder):
        made.append(folder)
        time.sleep(0.2)
        (folder / "done").touch()

    with ThreadPoolExecutor() as pool:
        seen = list(pool.map(lambda _: names(environments.once("a", ["x"], make)), range(3)))
    assert (len(made), seen) == (1, [["done"]] * 3)


def test_a_new_recipe_starts_afresh():
    environments.once("a", ["x"], lambda folder: (folder / "old").mkdir())
    assert names(environments.once("a", ["y"], lambda folder: (folder / "new").touch())) == ["new"]


def test_a_failed_installation_is_not_taken_for_the_one_before():
    environments.once("a", ["x"], lambda folder: (folder / "first").touch())
    with pytest.raises(environments.TallyError):
        environments.once("a", ["y"], lambda folder: environments.run("false"))
    assert names(environments.once("a", ["x"], lambda folder: (folder / "again").touch())) == ["again"]
