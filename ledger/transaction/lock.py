"""The lock on a tracked directory."""

import fcntl
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY


@contextmanager
def lock_directory(directory: Path, *, writing: bool) -> Iterator[None]:
    """Exclusive for a writer, and shared among readers. A reader creates nothing, so it needs no write access."""
    path = directory / LEDGER_DIRECTORY / "lock"
    if not writing and not path.exists():
        yield
        return
    fd = os.open(path, os.O_NONBLOCK | (os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW if writing else os.O_RDONLY), 0o666)
    wait_notice = threading.Timer(
        3, print, [f"Waiting for another process to finish with {directory}"], {"file": sys.stderr}
    )
    try:
        mode = fcntl.LOCK_EX if writing else fcntl.LOCK_SH
        try:
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            wait_notice.start()
            fcntl.flock(fd, mode)
            wait_notice.cancel()
        yield
    finally:
        wait_notice.cancel()
        os.close(fd)
