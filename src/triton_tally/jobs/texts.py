"""The texts in the files that `tally score` is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_tally.jobs.json_lines import BadLine, parse_object
from triton_tally.runtime.errors import TallyError
from triton_tally.runtime.files import read_lines, read_text

_JSON_LINES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Text:
    name: str
    content: str


def read_texts(paths: Sequence[Path], field: str | None) -> Iterator[Text]:
    """A file is one text. JSON Lines, known by its name or because `field` is given, has one on each line."""
    for path in paths:
        if field or path.suffix.lower() in _JSON_LINES:
            yield from _lines(path, field or "text")
        else:
            yield Text(str(path), read_text(path))


def _lines(path: Path, field: str) -> Iterator[Text]:
    for number, line in read_lines(path):
        try:
            record = parse_object(line)
            if not isinstance(record.get(field), str):
                raise BadLine(f"has no string in {field!r} (--field). Its fields are {list(record)}")
        except BadLine as fault:
            raise TallyError(f"Line {number} of {path} {fault}.") from None
        yield Text(f"{path}:{number}", record[field])
