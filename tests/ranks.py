"""Comparing ranks on any CPU: a token may trade places with those whose logprob is within the tolerance of its own."""


def assert_ranks(rows, ids, ranks, tolerance=1e-3):
    """`rows` is the reference's logprobs, one row for each id."""
    for row, token, rank in zip(rows, ids, ranks, strict=True):
        assert (row > row[token] + tolerance).sum() < rank <= (row >= row[token] - tolerance).sum()
