"""The failure that a user can mend."""


class TallyError(Exception):
    """An expected failure. The `tally` command prints it as one message, with no traceback."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
