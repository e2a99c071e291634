"""Which paths in a model directory are tracked."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY, UNTRACKED_ANYWHERE, UNTRACKED_AT_TOP, is_git_file, is_trackable
from ledger.errors import UsageError
from ledger.formats.ignore import IGNORE_FILE, compile_patterns, read_ignore_file
from ledger.formats.loader_rules import LoaderRules
from ledger.utils.paths import StrPath, resolve_path


@dataclass
class DirectoryScan:
    files: dict[str, bool] = field(default_factory=dict)
    """Each path that counts, and whether it reads as a regular file."""
    ignored: list[str] = field(default_factory=list)
    """The paths that `.ledgerignore` excludes. A directory that is excluded whole is listed once."""


class _FilesOnDisk:
    """The regular files under a directory, as a collection that lists nothing until it is iterated."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and is_trackable(path) and os.path.isfile(self._directory / path)

    def __iter__(self) -> Iterator[str]:
        return (path for path, regular in scan_directory(self._directory, b"").files.items() if regular)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def scan_directory(root: Path, patterns: bytes | None = None) -> DirectoryScan:
    """List `root` under the ignore `patterns`, by default those of its `.ledgerignore`. Links aren't entered."""
    patterns = read_ignore_file(root) if patterns is None else patterns
    matches = compile_patterns(patterns) if patterns else None
    rules = LoaderRules(_FilesOnDisk(root), lambda path: (root / path).read_bytes())
    scan = DirectoryScan()

    def visit_directory(prefix: str, parent_excluded: bool) -> None:
        with os.scandir(root / prefix) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        for entry in entries:
            path, is_directory = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            if entry.name in UNTRACKED_ANYWHERE or path in UNTRACKED_AT_TOP or (is_git_file(path) and not is_directory):
                continue
            if path.endswith(f"/{LEDGER_DIRECTORY}/store/data"):  # The private store of a nested tracked directory.
                continue
            # `wandb/` also matches a link of that name to a directory, which could not be tracked.
            excluded = matches is not None and (parent_excluded or matches(path + "/" * os.path.isdir(entry.path)))
            if excluded and not (
                path == IGNORE_FILE or rules.may_enter(path) or (not is_directory and rules.is_read(path))
            ):
                scan.ignored.append(path)
            elif is_directory:
                visit_directory(f"{path}/", excluded)
            else:
                scan.files[path] = os.path.isfile(entry.path)

    visit_directory("", False)
    return scan


def list_files(directory: Path) -> dict[str, bool]:
    """Map each path under `directory` that isn't ignored to whether it is a regular file."""
    return scan_directory(directory).files


def resolve_tracked_directory(directory: StrPath) -> Path:
    path = resolve_path(directory)
    if not path.is_dir():
        raise UsageError(f"there is no directory {directory}")
    if not (path / LEDGER_DIRECTORY).is_dir():
        raise UsageError(f"{directory} isn't tracked: it has no {LEDGER_DIRECTORY} directory. Start with `ledger init`")
    return path
