"""The life of a Python stub process."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from triton_tally.protocol.errors import TallyError
from triton_tally.settings import Settings


@contextmanager
def starting() -> Iterator[Settings]:
    """Wraps a model's `initialize`."""
    # Some builds of the stub ignore PYTHONPATH, which may be where the engine's library is.
    extra = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", *sys.path)]
    sys.path[:0] = extra
    # A thread with a response to send should not wait the default 5 ms behind one that computes.
    sys.setswitchinterval(0.001)
    try:
        yield Settings.from_environment()
    except TallyError as error:
        raise TallyError(str(error)) from None  # Triton prints the class, so let it be the plain one
    gc.freeze()  # or each full collection walks the vocabulary again


def die(cause: BaseException) -> NoReturn:
    """A stub that can serve no more exits, which `tally serve` and `tally probe` both notice."""
    logging.getLogger("tally").critical("The engine step stopped.", exc_info=cause)
    os._exit(1)
