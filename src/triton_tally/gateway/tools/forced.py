"""Reads an answer that a guide has forced to be calls."""

import re

import msgspec

from triton_tally.gateway.tools.calls import Call, Reader, ValueScanner

_HEAD = re.compile(r'[\s\[,}]*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\{)')
_TAIL = re.compile(r"[\s,}\]]*")


class ForcedReader(Reader):
    """The text is `{"name": ..., "arguments": {...}}` or a list of them, so the arguments can stream."""

    def __init__(self) -> None:
        self._held = ""
        self._count = 0
        self._arguments: ValueScanner | None = None

    def read(self, text: str, last: bool) -> tuple[str, list[Call]]:
        self._held += text
        calls: list[Call] = []
        while self._held:
            name = None
            if self._arguments is None:
                if (name := self._open()) is None:
                    break
                self._arguments = ValueScanner()
            end = self._arguments.end(self._held)
            calls.append(Call(self._count - 1, name, self._held[:end]))
            self._held = "" if end is None else self._held[end:]
            if end is not None:
                self._arguments = None
        self.called = self._count > 0 and self._arguments is None
        # Text is left over when the answer was cut short before a call's arguments began.
        left_over = last and not (self._count and _TAIL.fullmatch(self._held))
        return self._held if left_over else "", calls

    def _open(self) -> str | None:
        """The next call's name, once its arguments have begun."""
        if not (head := _HEAD.match(self._held)):
            return None
        try:
            name = msgspec.json.decode(head[1], type=str)
        except msgspec.DecodeError:
            return None
        self._held = self._held[head.end() :]
        self._count += 1
        return name
