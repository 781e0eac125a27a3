import gc
import weakref

import pytest

from triton_tally.heap import Collector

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
