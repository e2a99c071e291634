"""Creates a model directory atomically, so that a loader never finds part of it."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ledger.errors import LedgerError, Refused, UsageError
from ledger.formats.loader_rules import sort_for_install
from ledger.utils.durable import PARTIAL_PREFIX, sync_paths


def require_empty_directory(target: Path) -> None:
    """Raise UsageError unless `target` is absent or empty, apart from the leftovers of a killed attempt."""
    if os.path.lexists(target) and (not target.is_dir() or set(os.listdir(target)) - {_get_partial_name(target)}):
        raise UsageError(f"{target} already exists and isn't empty: name a new directory")


def _get_partial_name(target: Path) -> str:
    return PARTIAL_PREFIX + target.name[:50]


@contextmanager
def create_directory(target: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `target` if the block raises nothing.

    If `resumable`, it keeps what an earlier attempt left, and survives any exception other than a LedgerError.

    Raises UsageError unless `target` is absent or empty, and Refused if another process is creating it.
    """
    require_empty_directory(target)
    existed = os.path.lexists(target)
    # An existing directory may be a mount point or someone's working directory, so it is filled, not replaced.
    partial = (target if existed else target.parent) / _get_partial_name(target)
    lock, is_kept = _lock_partial_directory(partial, target), False
    try:
        for path in () if resumable else partial.iterdir():  # The leftovers of a killed attempt.
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        yield partial
        sync_paths(*(Path(directory) for directory, _, _ in os.walk(partial)))
        if existed:
            for child in sort_for_install(os.listdir(partial)):
                os.replace(partial / child, target / child)
        else:
            os.replace(partial, target)
        sync_paths(partial.parent)
    except BaseException as error:
        is_kept = resumable and not isinstance(error, LedgerError)
        raise
    finally:
        if not is_kept:
            shutil.rmtree(partial, ignore_errors=True)
        os.close(lock)


def _lock_partial_directory(partial: Path, target: Path) -> int:
    """Lock the directory that `target` is built in."""
    partial.mkdir(parents=True, exist_ok=True)
    fd = os.open(partial, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # NFS locks no directory, and then only an empty one is known to be unused.
        if isinstance(error, BlockingIOError) or os.listdir(fd):
            os.close(fd)
            raise Refused(f"another process is writing {target}, in {partial}") from None
    return fd
