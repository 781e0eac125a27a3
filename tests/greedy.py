"""Comparing picks with transformers. Two tokens can be closer than the arithmetic of two CPUs agrees on."""

import numpy as np


def assert_top(rows, top_ids, tolerance=1e-3):
    """`top_ids` are each row's best tokens, best first, but for swaps among logprobs within the tolerance."""
    rows = np.asarray(rows)
    if not len(rows):
        assert not len(top_ids)
        return
    top_ids = np.reshape(top_ids, (len(rows), -1))
    count = top_ids.shape[1]
    assert count and all(len(set(ids)) == count for ids in top_ids.tolist())
    best = -np.sort(np.partition(-rows, count - 1, axis=1)[:, :count], axis=1)
    np.testing.assert_allclose(np.take_along_axis(rows, top_ids, 1), best, atol=tolerance, rtol=0)


def assert_greedy(rows, ids, tolerance=1e-3):
    """Each id is within the tolerance of the best in its row of logprobs."""
    assert len(ids) == len(rows)
    assert_top(rows, ids, tolerance)
