"""What the readers of tool calls have in common."""

import re
import secrets
import string
from dataclasses import dataclass, field

_OUTSIDE_STRING = re.compile(r'["{}\[\]]')
_INSIDE_STRING = re.compile(r'["\\]')


def _new_id() -> str:
    """Nine letters and digits: Mistral's templates refuse any other id in the next turn."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass
class Call:
    """A call, or with no name, more arguments for the call at the same index."""

    index: int
    name: str | None
    arguments: str
    id: str = field(default_factory=_new_id, compare=False)


class Reader:
    """Splits an answer into content and calls, with the same result however the text is divided.

    This one is for a request without tools.
    """

    called = False
    """Whether the answer so far holds calls, all of them complete."""

    def read(self, text: str, last: bool) -> tuple[str, list[Call]]:
        return text, []


class ValueScanner:
    """Finds the end of one JSON object or array, in text that may come in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._skip = 0  # 1 if the last piece ended in the middle of an escape

    def end(self, text: str, start: int = 0) -> int | None:
        """The position after the closing bracket, or None if the value goes on past `text`."""
        position = start + self._skip
        while mark := (_INSIDE_STRING if self._in_string else _OUTSIDE_STRING).search(text, position):
            position = mark.end()
            if mark[0] == "\\":
                position += 1
            elif mark[0] == '"':
                self._in_string = not self._in_string
            else:
                self._depth += 1 if mark[0] in "{[" else -1
                if self._depth == 0:
                    return position
        self._skip = max(0, position - len(text))
        return None
