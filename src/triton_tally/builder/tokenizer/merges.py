"""BPE merges for a vocabulary that only ranks its pieces."""


def merges_of(ranked: list[str]) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third, in the order of the third. The best piece comes first."""
    known = set(ranked)
    cuts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in cuts if left in known and right in known]
