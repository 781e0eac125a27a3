"""The block pool, against a cache that holds each position's whole history in place of keys and values."""

import random

import pytest

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu

BLOCKS = 12


def test_tables_always_hold_their_own_tokens():
    from triton_tally.engines.paged.blocks import BLOCK_SIZE, BlockPool

    chance = random.Random(0)
    cache = [[None] * BLOCK_SIZE for _ in range(BLOCKS)]
    pool = BlockPool(BLOCKS, lambda source, target: cache.__setitem__(target, cache[source].copy()))
    running, reused = [], 0
    for _ in range(2000):
        ids = [int(chance.random() < 0.02) for _ in range(chance.randint(1, 150))]
        if opened := pool.open(ids, len(ids) - 1, spare=0):
            table, start = opened
            computed = chance.randint(start, len(ids))
            for position in range(start, computed):
                cache[table.blocks[position // BLOCK_SIZE]][position % BLOCK_SIZE] = ids[: position + 1]
            pool.publish(table, ids, computed)
            running.append((table, ids, computed))
            reused += start
        assert pool.used == len({block for table, _, _ in running for block in table.blocks})
        if not opened or chance.random() < 0.5:
            table, ids, computed = running.pop(chance.randrange(len(running)))
            held = [entry for block in table.blocks for entry in cache[block]]
            assert held[:computed] == [ids[: position + 1] for position in range(computed)]
            pool.close(table, ids, computed)
    assert reused > 10 * 2000
