"""The plugin with which `make test-fast` skips each test that reaches for something outside this process.

So no test has to be marked as fast, and none can make that run depend on a server or a download.
"""

import os
import pkgutil
import threading
import traceback
from unittest import mock

import pytest


def always(*_):
    return True


def is_the_tests_doing(*_):
    """Importing torch runs `ldconfig`, and the thread that compiles guides tries each in a process."""
    is_importing = any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return threading.current_thread() is threading.main_thread() and not is_importing


def is_hub_id(name):
    """sentence-transformers asks the hub about folders too, which fails before any request is made."""
    return not os.path.isabs(name)


WAYS_OUT = [
    ("subprocess.Popen.__init__", is_the_tests_doing, "starts a process"),
    ("playwright.sync_api.PlaywrightContextManager.__enter__", always, "needs a browser"),
    ("huggingface_hub.utils._validators.validate_repo_id", is_hub_id, "needs the hub"),  # every request calls it
    ("testbed.environments.once", always, "needs packages that are installed on first use"),
]


def pytest_collection_finish():
    for target, applies, reason in WAYS_OUT:
        mock.patch(target, skipping(pkgutil.resolve_name(target), applies, reason)).start()


def skipping(function, applies, reason):
    def call(*arguments, **options):
        if applies(*arguments):
            pytest.skip(reason)
        return function(*arguments, **options)

    return call
