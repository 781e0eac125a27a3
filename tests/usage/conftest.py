import os

import pytest

from testbed.postgresql import PostgreSQL, find_programs
from triton_tally.settings import Settings
from triton_tally.usage.database import Database


@pytest.fixture(scope="session")
def postgresql():
    if not (find_programs() or os.environ.get("CI")):
        pytest.skip("needs PostgreSQL's server, which is Debian's package postgresql")
    with PostgreSQL() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    """Of an empty database."""
    on_disk = f"sqlite:///{tmp_path}/usage.sqlite"
    url = on_disk if request.param == "sqlite" else request.getfixturevalue("postgresql").new_database()
    return Settings(database=url, journal_dir=str(tmp_path / "journals"), request_log=False)


@pytest.fixture
def database(settings):
    database = Database(settings)
    yield database
    database.close()
