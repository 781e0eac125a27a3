"""The finished choices of an answer that is not streamed. Their logprobs can come to hundreds of megabytes."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

_IN_MEMORY_BYTES = 8 << 20  # beyond that they go to a temporary file that has no name
_PART_BYTES = 1 << 20


class ChoiceSpool:
    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._places: dict[int, tuple[int, int]] = {}  # each choice's offset and size

    def add(self, index: int, choice: bytes) -> None:
        self._places[index] = self._file.tell(), len(choice)
        self._file.write(choice)

    def parts(self, opening: bytes, ending: bytes) -> Iterator[bytes]:
        """The choices in order with commas between, inside `opening` and `ending`. A small answer is one part."""
        part = opening
        for position, (_, (offset, size)) in enumerate(sorted(self._places.items())):
            if len(part) > _PART_BYTES:
                yield part
                part = b""
            self._file.seek(offset)
            part += (b"," if position else b"") + self._file.read(size)
        yield part + ending

    def close(self) -> None:
        self._file.close()
