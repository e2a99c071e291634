"""Path arguments."""

import os
from pathlib import Path

from ledger.errors import UsageError

StrPath = str | os.PathLike[str]


def resolve_path(path: StrPath) -> Path:
    """`Path.resolve`, less its RuntimeError on a loop of links."""
    return Path(os.path.realpath(path))


def require_not_nested(source: Path, directory: Path) -> None:
    if directory.is_relative_to(source):
        raise UsageError(f"can't take the files from {source}, as the model directory is inside it")


def require_outside(directory: Path, output: StrPath) -> Path:
    """Return the resolved `output`. Raises UsageError if it is inside the tracked `directory`."""
    path = resolve_path(output)
    if path.is_relative_to(directory):
        raise UsageError(
            f"{output} is inside the model directory, where it would fail `verify`: name a path outside it"
        )
    return path
