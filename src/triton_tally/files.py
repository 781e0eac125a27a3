"""Reading the files that users type."""

import codecs
from pathlib import Path

from triton_tally.protocol.errors import TallyError


def read_text(path: str | Path) -> str:
    """A file's text, the same whichever byte order mark and line ends its editor gave it."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise TallyError(f"Cannot read {path}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise TallyError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
