"""The patterns of `.ledgerignore`."""

__lazy_modules__ = ["pathspec"]

from collections.abc import Callable
from pathlib import Path

import pathspec

from ledger.errors import FormatError

IGNORE_FILE = ".ledgerignore"
MAX_IGNORE_BYTES = 1 << 16


def read_ignore_file(directory: Path) -> bytes:
    """The bytes of the directory's `.ledgerignore`, or none. At most one byte more than the limit is read."""
    if not (directory / IGNORE_FILE).is_file():
        return b""
    with open(directory / IGNORE_FILE, "rb") as file:
        return file.read(MAX_IGNORE_BYTES + 1)


def compile_patterns(data: bytes) -> Callable[[str], bool]:
    """A predicate for relative paths, from patterns in gitignore syntax. A directory's path ends in a slash."""

    if len(data) > MAX_IGNORE_BYTES:
        raise FormatError(f"{IGNORE_FILE} is larger than the limit of {MAX_IGNORE_BYTES} bytes")
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        return pathspec.GitIgnoreSpec.from_lines(text.splitlines()).match_file
    except ValueError as error:
        raise FormatError(f"{IGNORE_FILE} isn't text in gitignore syntax: {error}") from None
