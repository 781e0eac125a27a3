"""Checks of a request's size, worded the same wherever they are made."""

from triton_tally.protocol.errors import refuse


def check_count(name: str, count: int, unit: str, limit: int, setting: str) -> None:
    if count > limit:
        raise refuse(name, f"must have at most {limit} {unit} ({setting})", count)
