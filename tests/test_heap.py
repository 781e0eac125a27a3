import gc
import json
import os
import subprocess
import sys
import weakref

import pytest

from triton_tally.runtime.heap import Collector, returning_large_blocks

MIB = 1 << 20


class Failure(Exception):
    pass


def leave_a_cycle(size):
    """As a refused request does: the exception holds its frame, which holds the exception and the body."""
    body = b"x" * size
    try:
        raise Failure(len(body))
    except Failure as error:
        kept = error
    return weakref.ref(kept)


@pytest.fixture
def collector():
    gc.disable()
    yield Collector(32 * MIB)
    gc.enable()


def test_garbage_is_collected_each_time_that_it_outgrows_the_allowance(collector):
    for _ in range(3):
        small = leave_a_cycle(MIB)
        collector.collect_if_grown()
        assert small() is not None
        large = leave_a_cycle(40 * MIB)
        collector.collect_if_grown()
        assert (small(), large()) == (None, None)


def test_memory_that_was_in_use_at_a_collection_does_not_raise_the_allowance(collector):
    in_use = b"x" * (80 * MIB)
    collector.collect_if_grown()
    del in_use
    collector.collect_if_grown()
    garbage = leave_a_cycle(40 * MIB)
    collector.collect_if_grown()
    assert garbage() is None


# Frees a large block, as the first large request does, and tells whether the next one has a mapping of its own.
NEXT_BLOCK = """
import ctypes, json, os, sys
from triton_tally.runtime.heap import reuse_large_blocks

class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "arena ordblks smblks hblks e f g h i j".split()]

libc = ctypes.CDLL(None)
libc.mallinfo.restype = Mallinfo
if "--reuse" in sys.argv:
    reuse_large_blocks()
bytearray(8 << 20)
mapped = libc.mallinfo().hblks
block = bytearray(4 << 20)
print(json.dumps([libc.mallinfo().hblks > mapped, "MALLOC_MMAP_THRESHOLD_" in os.environ]))
"""


@pytest.mark.parametrize(
    ("users", "flags", "is_returned"),
    [({}, [], True), ({}, ["--reuse"], False), ({"MALLOC_MMAP_THRESHOLD_": str(MIB)}, ["--reuse"], True)],
    ids=["tritonserver", "a stub that runs a model", "the user's own threshold"],
)
def test_who_returns_large_blocks_and_passes_that_on(users, flags, is_returned):
    environment = returning_large_blocks(os.environ | users)
    output = subprocess.check_output([sys.executable, "-c", NEXT_BLOCK, *flags], env=environment)
    assert json.loads(output) == [is_returned, is_returned]
