"""Reading the files that users type, under the names that they give them."""

import codecs
import os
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


def ascii_name(folder: str | Path) -> str:
    """A name for the folder that is ASCII, and valid on this machine for as long as this process lives.

    Triton 2.51's stub starts Python in isolated mode, where file names are ASCII whatever the locale says.
    """
    if str(folder).isascii():
        return str(folder)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    os.set_inheritable(descriptor, True)  # `tally tritonserver` becomes the server
    return f"/proc/{os.getpid()}/fd/{descriptor}"
