"""Creates the store, migrates it from format 1, and maintains the guards that keep it out of git and of uploads.

- The root `.gitignore` lists the store. Git and the Hub both apply that file.
- An empty git repository inside the data directory makes `git clean` skip it. It holds no data, so a backup that
  excludes version-control files loses only the guards.
"""

__lazy_modules__ = ["ledger.storage.objects.local_store"]

import json
import os
import stat
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY
from ledger.core.segments import Blob, compute_sha256
from ledger.errors import IntegrityError
from ledger.storage.layout import (
    FORMAT_1_STORE_DATA,
    INHERITED,
    OBJECTS,
    PACKS,
    RECORDS,
    STORE,
    STORE_DATA,
    locate_store,
)
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.utils.content import Bytes
from ledger.utils.documents import decode_json
from ledger.utils.durable import PARTIAL_PREFIX, sync_paths, write_file

GITIGNORE = ".gitignore"
# The second pattern is for matchers that, unlike git, let an earlier negation outrank a directory's pattern.
_IGNORE_LINES = (f"/{STORE}/".encode(), f"/{STORE}/**".encode())
_GIT_HEAD = ".git/HEAD"


def require_unlinked_store(directory: Path) -> None:
    root = locate_store(directory)
    entries = (root / name for name in (OBJECTS, PACKS, RECORDS, ".git"))
    for path in (directory / LEDGER_DIRECTORY, directory / STORE, directory / FORMAT_1_STORE_DATA, root, *entries):
        if path.is_symlink():
            raise IntegrityError(f"{path} is a link, and the ledger writes nothing outside the model directory")


def prepare_store(directory: Path) -> None:
    """Leave a guarded store in the current layout. A kill at any step leaves one that `locate_store` finds whole."""
    root = locate_store(directory)
    for path in (directory / STORE, root, root / OBJECTS, root / PACKS, root / RECORDS):
        if not path.is_dir():
            path.mkdir(exist_ok=True)
            sync_paths(path.parent)
    # The guards come first: a format 1 store is protected by its name until the rename.
    _add_ignore_line(directory)
    _create_empty_repository(root)
    if (directory / FORMAT_1_STORE_DATA).is_dir():
        _migrate_store(directory / FORMAT_1_STORE_DATA, directory / STORE_DATA)


def is_store_exposed(directory: Path) -> bool:
    """Whether a guard is missing, as after restoring a backup that excluded version-control files."""
    root = directory / STORE_DATA
    return os.path.isdir(root) and not (_has_ignore_line(directory) and os.path.isfile(root / _GIT_HEAD))


def read_gitignore(directory: Path) -> bytes | None:
    return (directory / GITIGNORE).read_bytes() if (directory / GITIGNORE).is_file() else None


def _has_ignore_line(directory: Path) -> bool:
    """Git follows no link to an ignore file, and a later negated pattern could include the store again."""
    lines = (read_gitignore(directory) or b"").splitlines()
    last = next((line for line in reversed(lines) if line in _IGNORE_LINES or line.startswith(b"!")), None)
    return last in _IGNORE_LINES and not (directory / GITIGNORE).is_symlink()


def _add_ignore_line(directory: Path) -> None:
    if _has_ignore_line(directory):
        return
    path, text = directory / GITIGNORE, read_gitignore(directory) or b""
    if text:  # A thin format 1 history may track this file, and have no other copy of it.
        LocalObjectStore(directory).add_segment(
            Blob(GITIGNORE, len(text), compute_sha256(text), is_header=False), Bytes(text)
        )
    newline = b"\r\n" if b"\r\n" in text else b"\n"
    separator = newline if text and not text.endswith(b"\n") else b""
    mode = stat.S_IMODE(path.stat().st_mode) if path.is_file() else 0o666
    staged = (
        locate_store(directory) / f"{PARTIAL_PREFIX}gitignore"
    )  # In the model directory, a leftover would fail `verify`.
    write_file(staged, [text + separator + newline.join(_IGNORE_LINES) + newline], mode)
    os.replace(staged, path)
    sync_paths(directory)


def _create_empty_repository(root: Path) -> None:
    for name in ("objects", "refs"):
        (root / ".git" / name).mkdir(parents=True, exist_ok=True)
    if not (root / _GIT_HEAD).is_file():
        write_file(root / _GIT_HEAD, [b"ref: refs/heads/main\n"])


def _migrate_store(source: Path, target: Path) -> None:
    # Format 1 kept no copy of the records, so any of its objects may belong to a record on another git branch.
    root = target if target.exists() else source
    inherited = read_inherited_digests(root) | LocalObjectStore(source.parents[2], source).list_digests()
    write_file(root / INHERITED, [json.dumps(sorted(inherited)).encode()])
    if root == source:
        os.replace(source, target)
    else:  # An earlier release wrote here again after the migration.
        _merge_directory(source, target)
    target.with_name("README").unlink(missing_ok=True)  # It describes the format 1 layout.
    sync_paths(target.parent)


def _merge_directory(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir()):
        destination = target / entry.name
        if entry.is_dir() and not entry.is_symlink() and destination.is_dir() and not destination.is_symlink():
            _merge_directory(entry, destination)
        elif source.name == OBJECTS and destination.is_file():
            entry.unlink()  # The same bytes. Its base could be an object that now depends on it.
        else:
            os.replace(entry, destination)
    sync_paths(target)
    source.rmdir()


def read_inherited_digests(root: Path) -> set[str]:
    """The digests that the store held when it was migrated from format 1."""
    try:
        return set(decode_json((root / INHERITED).read_bytes(), list[str]))
    except FileNotFoundError:
        return set()
    except ValueError:
        raise IntegrityError(f"{root / INHERITED} is damaged: restore it from a backup, or remove it") from None
