"""The digests of large working files, valid for as long as each file's metadata stays the same.

An entry is made only if any later write must change that metadata:

- The file system is a local one that updates timestamps on a write through a memory map.
- The file is synced before it is hashed. That write-protects its mapped pages, so the next write faults.
- The file system's clock has passed the file's timestamps, so that a write can't share their tick.

The cache is in LEDGER_HOME, where whoever can write to the model directory can't forge it.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ledger.core.segments import compute_sha256
from ledger.core.state import File, State
from ledger.errors import LedgerError
from ledger.formats.checkpoint import CheckpointListing
from ledger.signing.keys import locate_home_file
from ledger.utils.content import Content
from ledger.utils.durable import sync_paths, write_file

MIN_CACHED_SIZE = 1 << 20
"""A smaller file is hashed in less time than the clock takes to tick."""

_FILE_SYSTEMS = ("ext3", "ext4", "xfs", "btrfs", "f2fs", "overlay")
_CLOCK_REALTIME_COARSE = 5  # Linux takes file timestamps from this clock.
_CLOCK_TIMEOUT_NS = 20_000_000


class FileStat(NamedTuple):
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    def matches_renamed(self, other: "FileStat | None") -> bool:
        """Whether `other` is this file, unwritten since. A rename changes only the ctime."""
        return other is not None and self[:4] == other[:4]


def read_stat(path: Path) -> FileStat | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return FileStat(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def find_file_system(path: Path) -> str | None:
    """The type of the file system that holds `path`, where Linux reports it."""
    target, mounts = os.fsencode(os.path.realpath(path)) + b"/", {}
    with suppress(OSError):
        for _, escaped, kind, *_ in map(bytes.split, Path("/proc/self/mounts").read_bytes().splitlines()):
            point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped).rstrip(b"/") + b"/"
            if target.startswith(point):
                mounts[len(point)] = kind.decode()
    return mounts[max(mounts)] if mounts else None


def _wait_for_clock(timestamp_ns: int) -> bool:
    """Wait briefly until a write would get a later timestamp than `timestamp_ns`. False on a timeout."""
    granularity_ns = 10**9 if timestamp_ns % 10**9 == 0 else 0
    while (remaining_ns := timestamp_ns + granularity_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)) >= 0:
        if remaining_ns > _CLOCK_TIMEOUT_NS:
            return False
        time.sleep(0.001)
    return True


def observe_files(locations: Mapping[str, Path], *, synced: bool = False) -> dict[str, FileStat]:
    """The metadata of each cacheable file in `locations`, which any write from now on changes.

    Files that are `synced` already aren't opened, which would break a lease on them.
    """
    observed = {}
    for path, location in locations.items():
        status = read_stat(location)
        if status and status.size >= MIN_CACHED_SIZE and find_file_system(location) in _FILE_SYSTEMS:
            with suppress(OSError):
                if _wait_for_clock(status.ctime_ns):
                    if not synced:
                        sync_paths(location)
                    observed[path] = status
    return observed


class StatCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = locate_home_file(directory, "stats")

    @cached_property
    def _entries(self) -> dict[str, tuple[FileStat, File]]:
        try:
            data = self._path.read_bytes()
            rows = json.loads(data[64:]) if compute_sha256(data[64:]).encode() == data[:64] else []
            return {path: (FileStat(*status), File(path, entry.encode())) for path, status, entry in rows}
        except (OSError, ValueError, TypeError, LedgerError):
            return {}

    def find_unchanged(self, paths: Iterable[str]) -> dict[str, File]:
        """The cached entry of each of `paths` whose metadata is as it was."""
        cached = ((path, *self._entries[path]) for path in paths if path in self._entries)
        return {path: file for path, status, file in cached if read_stat(self._directory / path) == status}

    def get_stat(self, path: str) -> FileStat:
        return self._entries[path][0]

    def update_entries(self, entries: Mapping[str, tuple[FileStat, File]]) -> None:
        if not entries:
            return
        self._entries.update(entries)
        current = {path: self._entries[path] for path in self.find_unchanged(self._entries)}
        data = json.dumps([[path, status, file.entry.decode()] for path, (status, file) in current.items()]).encode()
        with suppress(OSError, LedgerError):  # Without the cache, the files are hashed again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_file(self._path, [compute_sha256(data).encode(), data], batched=True)

    def add_renamed(self, observed: Mapping[str, FileStat], files: Mapping[str, File]) -> None:
        """Cache `files`, which were `observed` with those contents before they were renamed into the directory."""
        current = {path: status for path in observed if (status := read_stat(self._directory / path))}
        self.update_entries({p: (s, files[p]) for p, s in current.items() if observed[p].matches_renamed(s)})

    def scan_listing(self, listing: CheckpointListing) -> tuple[State, dict[str, Content]]:
        """`listing.scan()`, which hashes every byte, with its results cached."""
        observed = observe_files({path: self._directory / path for path in listing.headers})
        state, contents = listing.scan()
        # The headers were read before the files were observed.
        stable = [path for path in observed if self._has_header(path, listing)]
        self.update_entries({path: (observed[path], state.files[path]) for path in stable})
        return state, contents

    def _has_header(self, path: str, listing: CheckpointListing) -> bool:
        if (header := listing.headers[path]) is None:
            return True
        with open(self._directory / path, "rb") as file:
            size = len(header.raw) + sum(slot.size for slot in header.locations.values())
            return file.read(len(header.raw)) == header.raw and os.fstat(file.fileno()).st_size == size

    def move_to(self, directory: Path) -> None:
        """Follow the files, which were renamed into `directory`."""
        observed = {path: status for path, (status, _) in self._entries.items()}
        StatCache(directory).add_renamed(observed, {path: file for path, (_, file) in self._entries.items()})
        self._path.unlink(missing_ok=True)
