import json
import os
import subprocess
import sys

import pytest

from triton_tally.runtime.heap import returning_large_blocks

MIB = 1 << 20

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
