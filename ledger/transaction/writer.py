"""The one write path: nothing else changes a tracked file.

1. `check_working_files` hashes what will be touched, and refuses unless it is what the head says.
2. `stage_files` builds the new bytes beside the store and verifies them.
3. `commit_record` makes the intent durable, withdraws every file that a loader starts from, patches in place the files
   that no other process has open, appends the record and moves the files in.

Until the record is appended the change can be undone, and from then on it can be finished: see the journal.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ledger.core.records import Record
from ledger.core.segments import Difference, Segment, split_moves
from ledger.core.state import File, State
from ledger.errors import IntegrityError, LedgerError, Refused
from ledger.formats.checkpoint import find_configured_weights
from ledger.formats.loader_rules import get_entry_rank, sort_for_install
from ledger.storage.database import Database
from ledger.storage.layout import UNRECORDED_HINT
from ledger.storage.record_archive import RecordArchive
from ledger.storage.resolver import ContentResolver
from ledger.storage.stat_cache import FileStat, StatCache, observe_files, read_stat
from ledger.storage.working_tree import list_with_ignored
from ledger.transaction.journal import FileMove, Intent, Journal
from ledger.utils.content import (
    BLOCK_SIZE,
    MIN_BULK_COUNT,
    FileRange,
    Spool,
    compute_digests,
    get_file_range,
    map_with_progress,
    write_at,
)
from ledger.utils.durable import create_file, get_common_mode, sync_paths
from ledger.utils.fingerprints import matches_fingerprint
from ledger.utils.lease import acquire_lease, is_lease_available, is_lease_held
from ledger.utils.paths import resolve_path


def write_segments(
    fd: int,
    layout: Sequence[tuple[Segment, int]],
    resolver: ContentResolver,
    fingerprints: Mapping[str, bytes] | None = None,
) -> None:
    """Write each segment at its offset. Each is read back, and compared with its fingerprint or its digest."""

    def write_segment(item: tuple[Segment, int]) -> None:
        segment, target = item[0], FileRange(fd, item[1], item[0].size)
        supplied = resolver.get_supplied(segment.sha256)
        if fingerprints and segment.sha256 in fingerprints and supplied and supplied.is_private:
            supplied.copy_to(fd, target.start)
            if matches_fingerprint(target, fingerprints[segment.sha256]):
                return
        resolver.copy_segment(segment, target)

    small = resolver.read_small(segment for segment, _ in layout)
    runs: list[tuple[int, bytearray]] = []
    for segment, offset in (item for item in layout if item[0].sha256 in small):
        if not runs or runs[-1][0] + len(runs[-1][1]) != offset:
            runs.append((offset, bytearray()))
        runs[-1][1].extend(small[segment.sha256])
    for offset, data in runs:
        write_at(fd, data, offset)
        if FileRange(fd, offset, len(data)).read_all() != data:
            raise IntegrityError(f"the {len(data)} bytes written at offset {offset} didn't read back the same")
    remaining = [item for item in layout if item[0].sha256 not in small]
    map_with_progress("Writing", write_segment, remaining, lambda item: item[0].size)


@dataclass
class _FilePatch:
    """Some tensors of a file get new bytes, and the file keeps its layout."""

    layout: list[tuple[Segment, int]]
    fd: int | None = None
    undo: list[tuple[int, int]] = field(default_factory=list)


class FileWriter:
    def __init__(
        self,
        resolver: ContentResolver,
        working: State,
        after: State,
        *,
        salvage: bool = False,
        preserved: Container[str] = (),
        fingerprints: Mapping[str, bytes] | None = None,
    ) -> None:
        """Take the directory from `working` to `after`. With `salvage`, the files that this displaces are kept."""
        self._resolver, self._directory, self._working, self._after = resolver, resolver.directory, working, after
        self._salvage, self._fingerprints = salvage, fingerprints or {}
        self._journal = Journal(self._directory)
        self._changed: dict[str, list[Difference]] = defaultdict(list)
        for difference in split_moves(working.differences(after)):
            if difference.file not in preserved:
                self._changed[difference.file].append(difference)
        self._present = list_with_ignored(self._directory, self._changed) if self._changed else {}
        self._paths = self._list_moved_paths()
        # Asked now, before any thread of ours has a file open.
        self._leasable = {
            path for path in self._changed if self._keeps_layout(path) and is_lease_available(self._directory / path)
        }
        self._patches: dict[str, _FilePatch] = {}
        self._leases = ExitStack()

    def _list_moved_paths(self) -> list[str]:
        """The changed files and those that a loader starts from, in installation order."""
        configured = set()
        for state in (self._resolver.state, self._after) if self._changed else ():
            with suppress(IntegrityError):
                configured.add(find_configured_weights(state.files, partial(self._resolver.read_file, state)))
        entries = {path for path in self._present if get_entry_rank(path) is not None or path in configured}
        return sorted(sort_for_install(entries | self._changed.keys()), key=lambda path: path in configured)

    def _keeps_layout(self, path: str) -> bool:
        return not self._salvage and all(difference.name is not None for difference in self._changed[path])

    def check_working_files(self) -> None:
        if unrecorded := [
            path for path in self._paths if path not in self._working.files and path not in self._changed
        ]:
            raise IntegrityError(f"{unrecorded[0]} isn't recorded, and a loader may read it instead: {UNRECORDED_HINT}")
        touched: list[Segment] = []
        for path, differences in self._changed.items():
            if (file := self._working.files.get(path)) is None:
                self._require_vacant(path)
            elif not self._present.get(path):
                raise IntegrityError(f"{path} is missing: `ledger restore` brings it back")
            elif (self._directory / path).stat().st_size != file.size:
                raise IntegrityError(f"{path} has an unrecorded change: {UNRECORDED_HINT}")
            elif self._keeps_layout(path):
                touched += [file.blob, *(difference.before for difference in differences if difference.before)]
            else:
                touched += file.segments
        known = [segment for segment in touched if segment.sha256 in self._fingerprints]
        matches = map_with_progress("Checking", self._match_working, known, lambda segment: segment.size)
        touched = [segment for segment in touched if segment.sha256 not in self._fingerprints]
        touched += [segment for segment, is_match in zip(known, matches, strict=True) if not is_match]
        ranges = [self._resolver.locate_working(segment) for segment in touched]
        for segment, content, digest in zip(touched, ranges, compute_digests(ranges), strict=True):
            if digest != segment.sha256:
                raise IntegrityError(f"{segment} has an unrecorded change: {UNRECORDED_HINT}")
            self._resolver.mark_verified(digest, content)

    def _match_working(self, segment: Segment) -> bool:
        content = self._resolver.locate_working(segment)
        if is_match := matches_fingerprint(content, self._fingerprints[segment.sha256]):
            self._resolver.mark_verified(segment.sha256, content)
        return is_match

    def _require_vacant(self, path: str) -> None:
        descendants = (Path(parent, name) for parent, _, names in os.walk(self._directory / path) for name in names)
        for other in (*self._present, *(child.relative_to(self._directory).as_posix() for child in descendants)):
            is_removed = other in self._working.files and other not in self._after.files
            if not is_removed and (f"{other}/".startswith(f"{path}/") or path.startswith(f"{other}/")):
                raise Refused(
                    f"the existing file {other} conflicts with {path}, which this change creates: "
                    "move it, or record it with `ledger commit`"
                )

    def require_no_inner_links(self) -> None:
        """A tracked link to a file that changes would change with it, unrecorded."""
        changed = {self._directory / path for path in self._changed} if not self._salvage else set()
        for path in self._present.keys() - self._changed.keys():
            if (link := self._directory / path).is_symlink() and (resolve_path(link) in changed):
                raise Refused(
                    f"{path} is a link to a file that this would change: replace it with a copy, or remove it"
                )

    def stage_files(self, spool: Spool) -> dict[str, Path]:
        """Prepare every new byte without touching a working file. Returns the files that were built whole."""
        self._journal.work.mkdir()
        built, store = {}, self._resolver.store
        store.save_modes({path: self._directory / path for path in self._changed if path not in self._after.files})
        modes = store.read_modes()
        for index, path in enumerate(self._paths):
            if path not in self._changed or path not in self._after.files:
                continue
            file = self._after.files[path]
            if self._keeps_layout(path):
                self._stage_patch(index, file, spool)
            else:
                built[path] = self._journal.get_work_path("new", index)
                with create_file(built[path]) as fd:
                    self._copy_permissions(fd, self._directory / path, self._list_permission_sources(file))
                    if (
                        path in modes
                        and path not in self._present
                        and not self._resolver.get_supplied(file.blob.sha256)
                    ):
                        os.fchmod(fd, modes[path] & (get_common_mode(self._list_permission_sources(file)) | 0o711))
                    write_segments(fd, self._resolver.list_segment_offsets(file), self._resolver, self._fingerprints)
        return built

    def _stage_patch(self, index: int, file: File, spool: Spool) -> None:
        working_path, locations = (
            self._directory / file.path,
            self._resolver.get_header(self._working.files[file.path]).locations,
        )
        patch = _FilePatch([(d.after, locations[d.name].start) for d in self._changed[file.path] if d.after and d.name])
        # A patch in place writes its bytes three times, range by range, so a large one is no cheaper than a copy.
        cost = 3 * sum(segment.size for segment, _ in patch.layout) + BLOCK_SIZE * (len(patch.layout) // MIN_BULK_COUNT)
        if cost > file.size or file.path not in self._leasable:
            self._patch_copy(index, get_file_range(working_path), working_path, patch)
            return
        for segment, _ in patch.layout:
            supplied = self._resolver.get_supplied(segment.sha256)
            if supplied is None or not supplied.is_private:  # Its source may be about to move.
                self._resolver.supply(segment.sha256, self._resolver.copy_segment(segment, spool.reserve(segment.size)))
        patch.undo = [(offset, segment.size) for segment, offset in patch.layout]
        with create_file(self._journal.get_work_path("undo", index)) as fd:
            end = 0
            for offset, size in patch.undo:
                FileRange(working_path, offset, size).copy_to(fd, end)
                end += size
        self._patches[file.path] = patch

    def _patch_copy(self, index: int, original: FileRange, template: Path, patch: _FilePatch) -> None:
        with create_file(self._journal.get_work_path("new", index)) as fd:
            self._copy_permissions(fd, template, [])
            end = 0
            for offset, size in sorted((offset, segment.size) for segment, offset in patch.layout):
                if offset > end:
                    original.get_range(end, offset - end).copy_to(fd, end)
                end = offset + size
            original.get_range(end, original.size - end).copy_to(fd, end)
            write_segments(fd, patch.layout, self._resolver, self._fingerprints)

    def _list_permission_sources(self, file: File) -> list[Path]:
        """The files that a new one is made from, and is to be as private as."""
        source = self._resolver.get_supplied(file.blob.sha256)
        copied = [source.file] if isinstance(source, FileRange) and isinstance(source.file, Path) else []
        return copied + (self._resolver.list_weight_paths() if file.blob.is_header else [])

    @staticmethod
    def _copy_permissions(fd: int, original: Path, permission_sources: list[Path]) -> None:
        if not original.is_file():
            os.fchmod(fd, stat.S_IMODE(os.fstat(fd).st_mode) & (get_common_mode(permission_sources) | 0o600))
        else:
            status = original.stat()
            with suppress(PermissionError):
                os.fchown(fd, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
            os.fchmod(fd, stat.S_IMODE(status.st_mode))

    def commit_record(
        self,
        database: Database,
        record: Record,
        before: State,
        preceding: Sequence[Record] = (),
        replaced: Sequence[Record] = (),
    ) -> None:
        """Commit `record` to a database whose state is `before`. The caller then recovers the journal.

        The `preceding` records are committed with it, before it, and together they displace the `replaced` rows.
        """
        records = [*preceding, record]
        is_single_file = len(self._changed) == 1 and not self._patches and not self._salvage
        atomic = is_single_file and all(
            path in self._after.files and path in self._working.files for path in self._changed
        )
        moves = [self._plan_move(path) for path in self._paths]
        intent = Intent(record.number, record.digest, moves, atomic, self._salvage)
        self._journal.write_intent(intent)
        cache = StatCache(self._directory)
        with self._leases:
            for path, patch in self._patches.items():
                patch.fd = acquire_lease(self._directory / path)
                if patch.fd is not None:
                    self._leases.callback(os.close, patch.fd)
            cached = cache.find_unchanged(path for path in self._paths if path in self._working.files)
            verified = {p: cache.get_stat(p) for p, f in cached.items() if f.digest == self._working.files[p].digest}
            self._journal.withdraw_files(intent)
            for index, path in enumerate(self._paths):
                if path in self._patches:
                    self._patch_withdrawn(index, self._patches[path])
            sync_paths(self._journal.work)
            observed = observe_files(self._find_verified_slots(verified), synced=True)
            if preceding or replaced:
                database.replace_records(records[0].number, records, self._after)
            else:
                database.append_record(record, self._after)
        self._install_files(intent, database, records, replaced, before)
        cache.add_renamed(observed, self._after.files)

    def _find_verified_slots(self, verified: Mapping[str, FileStat]) -> dict[str, Path]:
        """The files about to be placed whose every byte is known: built whole, or made from a `verified` original."""
        locations = {}
        for index, path in enumerate(self._paths):
            old, new, own = (self._journal.get_work_path(kind, index) for kind in ("old", "new", "own"))
            known = path in verified and (not os.path.lexists(old) or verified[path].matches_renamed(read_stat(old)))
            if path in self._after.files and (known or (path in self._changed and not self._keeps_layout(path))):
                locations[path] = old if path not in self._changed else own if own.exists() else new
        return locations

    def _plan_move(self, path: str) -> FileMove:
        action = "hide" if path not in self._changed else "write" if path in self._after.files else "remove"
        return FileMove(path, action, self._patches[path].undo if path in self._patches else [])

    def _patch_withdrawn(self, index: int, patch: _FilePatch) -> None:
        old = self._journal.get_work_path("old", index)
        if patch.fd is not None and is_lease_held(patch.fd):
            os.replace(old, self._journal.get_work_path("own", index))
            sync_paths(self._journal.work)
            write_segments(patch.fd, patch.layout, self._resolver, self._fingerprints)
            os.fsync(patch.fd)
        else:  # Someone opened the file before it moved, and keeps it as it was.
            self._patch_copy(index, FileRange(patch.fd or old, 0, old.stat().st_size), old, patch)

    def _install_files(
        self, intent: Intent, database: Database, records: Sequence[Record], replaced: Sequence[Record], before: State
    ) -> None:
        archive = RecordArchive(self._directory)
        try:
            # Before any file moves in, so that a database rebuilt from the archive never lags behind the files.
            for record in records:
                archive.add_record(record)
            self._journal.install_files(intent)
        except (OSError, LedgerError):
            if self._journal.can_undo(intent):
                for record in reversed(records):
                    archive.remove_record(record)
                database.replace_records(records[0].number, replaced, before)
            raise
