"""Files and directories that appear whole or not at all, and stay after a power cut."""

import fcntl
import mmap
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from operator import and_
from pathlib import Path

from ledger.errors import UsageError
from ledger.utils.content import Buffer, get_file_range, write_at

PARTIAL_PREFIX = ".partial-"
_FICLONE = 0x40049409  # Linux's ioctl that makes two files share their blocks.
_WINDOW_SIZE = 1 << 24


def sync_paths(*paths: Path) -> None:
    for path in dict.fromkeys(paths):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


@contextmanager
def create_file(path: Path, mode: int = 0o666) -> Iterator[int]:
    """A new file's descriptor. The file is synced when the block ends."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    try:
        yield fd
        os.fsync(fd)
    finally:
        os.close(fd)


def get_common_mode(files: Iterable[Path]) -> int:
    """The permissions to read and write that all of these files grant, as far as they exist."""
    return reduce(and_, (path.stat().st_mode for path in set(files) if os.path.isfile(path)), 0o666)


def copy_file(source: Path, target: Path, *, bypass_cache: bool = False) -> None:
    """Copy and sync. For a copy that won't be read soon, `bypass_cache` is faster and evicts no cached page."""
    content = get_file_range(source)
    with create_file(target, get_common_mode([source]) | 0o200) as fd:
        copied_bytes = _copy_uncached(source, target, content.size) if bypass_cache and hasattr(os, "O_DIRECT") else 0
        content.get_range(copied_bytes, content.size - copied_bytes).copy_to(fd, copied_bytes)


def _copy_uncached(source: Path, target: Path, size: int) -> int:
    """Copy as much as the file system lets go this way, and return how much that was."""
    copied_bytes = 0
    with suppress(OSError, ValueError), open(source, "rb") as file, open(target, "r+b", buffering=0) as copy:
        with suppress(OSError):
            fcntl.ioctl(copy, _FICLONE, file.fileno())
            return size
        fcntl.fcntl(copy, fcntl.F_SETFL, os.O_DIRECT)
        while copied_bytes + _WINDOW_SIZE <= size:
            with mmap.mmap(file.fileno(), _WINDOW_SIZE, prot=mmap.PROT_READ, offset=copied_bytes) as window:
                copied_bytes += os.pwrite(copy.fileno(), window, copied_bytes)
    return copied_bytes


@contextmanager
def replace_atomically(path: Path, *, overwrite: bool = True, batched: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block raises nothing.

    If `batched`, the caller syncs the directory.
    """
    if not path.parent.is_dir():
        raise UsageError(f"can't write {path}: there is no directory {path.parent}")
    if path.exists() and not path.is_file():
        raise UsageError(f"can't write {path}: it isn't a regular file")
    partial = path.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
    try:
        yield partial
        (os.replace if overwrite else os.link)(partial, path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()
    if not batched:
        sync_paths(path.parent)


def write_file(path: Path, chunks: Iterable[Buffer], mode: int = 0o666, **options: bool) -> None:
    """Write a file atomically, and sync it.

    Args:
        path: The file to create or replace.
        chunks: Its bytes, in order.
        mode: Its permissions, before the umask.
        **options: The options of `replace_atomically`.

    Raises:
        UsageError: The parent directory doesn't exist, or `path` isn't a regular file.
    """
    with replace_atomically(path, **options) as partial, create_file(partial, mode) as fd:
        offset = 0
        for chunk in chunks:
            write_at(fd, chunk, offset)
            offset += len(chunk)
