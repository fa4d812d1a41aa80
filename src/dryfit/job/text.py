"""Reading a small text file however it was saved."""

import codecs
from pathlib import Path

from dryfit.errors import InputError
from dryfit.job.problems import did_you_mean

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(start: bytes) -> str:
    """The Unicode encoding of a file that begins with these bytes."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def missing(path: Path) -> str:
    """Says that a file is not there, and names a neighbour that may have been meant."""
    try:
        neighbours = [entry.name for entry in path.parent.iterdir()]
    except OSError:
        neighbours = []
    return f"{path} does not exist.{did_you_mean(path.name, [n for n in neighbours if n.endswith(path.suffix)])}"


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except FileNotFoundError:
        raise InputError(missing(path)) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB for such a file.")
    try:
        text = content.decode(detect_encoding(content))
    except UnicodeDecodeError:
        # Windows' legacy code page, which is what an accent in a comment usually means.
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
