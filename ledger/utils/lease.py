"""Proof that a file is open in no other process, so that patching it can't reach a model that is already loaded."""

import fcntl
import os
import signal
import stat
from pathlib import Path


def acquire_lease(path: Path) -> int | None:
    """A descriptor under a write lease, if `path` is a regular file with one link that nobody has open or mapped."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return None
    try:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        # When someone else opens the file, the holder is signalled. SIGIO, the default, would kill this process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        if is_lease_held(fd):
            return fd
    except OSError:
        pass
    os.close(fd)
    return None


def is_lease_held(fd: int) -> bool:
    """False once someone has begun to open the file, or has linked it."""
    status = os.fstat(fd)
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and fcntl.fcntl(fd, fcntl.F_GETLEASE) == fcntl.F_WRLCK


def is_lease_available(path: Path) -> bool:
    """Whether a lease would be granted now."""
    fd = acquire_lease(path)
    if fd is not None:
        os.close(fd)
    return fd is not None
