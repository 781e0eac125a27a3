"""The plugin with which `make test-fast` skips each test that reaches for something outside this process.

So no test has to be marked as fast, and none can make that run depend on a server or a download.
"""

import pkgutil
import threading
from unittest import mock

import pytest

WAYS_OUT = {
    "subprocess.Popen.__init__": "starts a process",
    "playwright.sync_api.PlaywrightContextManager.__enter__": "needs a browser",
    "huggingface_hub.utils._validators.validate_repo_id": "needs a model from the hub",  # every request calls it
    "testbed.environments.once": "needs packages that are installed on first use",
}


def pytest_collection_finish():
    """Not earlier, since a library may start a process while it is imported."""
    for target, reason in WAYS_OUT.items():
        mock.patch(target, skipping(pkgutil.resolve_name(target), reason)).start()


def skipping(function, reason):
    def call(*arguments, **options):
        if threading.current_thread() is threading.main_thread():  # others are Tally's, such as the guides' compiler
            pytest.skip(reason)
        return function(*arguments, **options)

    return call
