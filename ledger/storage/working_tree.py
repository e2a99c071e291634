"""The permitted differences between a tracked directory and its recorded state.

- Git's own files are never compared, although a format 1 state may hold them.
- A published copy lacks training state.
- A recorded file is compared even if `.ledgerignore` matches it. The next `commit` stops tracking it.
- A rollback leaves `.ledgerignore` in place if the target's patterns would expose files that are ignored now.
"""

__lazy_modules__ = ["ledger.formats.training_state", "ledger.storage.resolver"]

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ledger.core.paths import is_git_file
from ledger.core.segments import compute_sha256
from ledger.core.state import File, State
from ledger.errors import Refused
from ledger.formats.checkpoint import CheckpointListing, list_checkpoint, read_headers
from ledger.formats.directory_scan import list_files, scan_directory
from ledger.formats.ignore import IGNORE_FILE, read_ignore_file
from ledger.formats.training_state import is_training_state, read_omitted_list
from ledger.storage.database import Database
from ledger.storage.resolver import ContentResolver
from ledger.utils.paths import resolve_path
from ledger.utils.text import join_messages


def find_omitted_files(directory: Path, recorded: State) -> list[str]:
    """The recorded training state that `publish` left out of this copy."""
    absent = [p for p in read_omitted_list(directory) if p in recorded.files and not os.path.lexists(directory / p)]
    if not absent:
        return []
    rules = ContentResolver(directory, recorded).get_loader_rules(recorded)
    return [path for path in absent if is_training_state(path, rules)]


def _is_ignore_file_retained(directory: Path, recorded: State) -> bool:
    """Whether `.ledgerignore` isn't the recorded one, and has the signed bytes that a rollback left in place."""
    if not (directory / IGNORE_FILE).is_file():
        return False
    digest, blob = compute_sha256(read_ignore_file(directory)), recorded.get_segment(IGNORE_FILE, None)
    if blob is not None and blob.sha256 == digest:
        return False
    for record in Database.for_directory(directory).iter_records(backwards=True):
        for change in (change for change in record.files if change.file == IGNORE_FILE):
            if not record.is_revert:
                return False
            if change.before is not None and change.before.sha256 == digest:
                return True
    return False


def find_exempt_paths(directory: Path, recorded: State) -> set[str]:
    """The paths at which `directory` may differ from `recorded`."""
    exempt = {*filter(is_git_file, recorded.files), *find_omitted_files(directory, recorded)}
    return exempt | {IGNORE_FILE} if _is_ignore_file_retained(directory, recorded) else exempt


def _hash_files(directory: Path, paths: Iterable[str], recorded: State) -> Iterable[File]:
    """The entries of those `paths` that are readable files, except behind a linked directory."""
    locations = {path: directory / path for path in paths}
    files = {path: file.is_file() and resolve_path(file.parent) == file.parent for path, file in locations.items()}
    return read_headers(directory, files).match_recorded(recorded).scan()[0].files.values()


def reconcile_state(directory: Path, recorded: State, scanned: State) -> State:
    """The `scanned` state of `directory`, less its permitted differences from `recorded`: compare this with that."""
    if scanned.digest == recorded.digest:
        return scanned
    exempt = find_exempt_paths(directory, recorded)
    unlisted = _hash_files(directory, recorded.files.keys() - scanned.files.keys() - exempt, recorded)
    compared = [file for path, file in scanned.files.items() if path not in exempt]
    return State([*compared, *unlisted, *(file for path, file in recorded.files.items() if path in exempt)])


def list_with_ignored(directory: Path, paths: Iterable[str]) -> dict[str, bool]:
    """`list_files`, and whatever it leaves out at `paths` or in place of their parent directories."""
    files = list_files(directory)
    for path in (path for path in paths if path not in files):
        for candidate in (*map(str, reversed(PurePosixPath(path).parents[:-1])), path):
            location = directory / candidate
            if location.is_symlink() or (location.exists() and not location.is_dir()):
                files[candidate] = location.is_file()
                break
    return files


def _read_patterns(resolver: ContentResolver, state: State) -> bytes:
    return resolver.read_file(state, IGNORE_FILE) if IGNORE_FILE in state.files else b""


def _find_exposed_paths(directory: Path, patterns: bytes, state: State) -> list[str]:
    """The files that are ignored now, and would be extra to `state` under `patterns`."""
    current = scan_directory(directory)
    if not current.ignored:
        return []
    return sorted(scan_directory(directory, patterns).files.keys() - current.files.keys() - state.files.keys())


def find_preserved_paths(resolver: ContentResolver, working: State, after: State, *, is_rollback: bool) -> set[str]:
    """The paths that differ between `working` and `after`, and that the write path must leave as they are.

    Raises:
        Refused: `after` has patterns that would expose ignored files, and this isn't a rollback.
    """
    directory, preserved = resolver.directory, set()

    def get_digest(state: State, path: str) -> str | None:
        return state.files[path].digest if path in state.files else None

    def is_on_disk(state: State, path: str) -> bool:
        if path not in state.files:
            return not os.path.lexists(directory / path)
        return [file.digest for file in _hash_files(directory, [path], state)] == [get_digest(state, path)]

    changed = {p for p in working.files.keys() | after.files.keys() if get_digest(working, p) != get_digest(after, p)}
    for path in filter(is_git_file, changed):
        # The root .gitignore keeps the store out of uploads.
        if path == ".gitignore" or not is_on_disk(working, path):
            preserved.add(path)
    if IGNORE_FILE in changed:
        exposed = _find_exposed_paths(directory, _read_patterns(resolver, after), after)
        if exposed and not is_rollback:
            raise Refused(
                f"the new {IGNORE_FILE} no longer excludes {join_messages(exposed, 3)}, which would fail `verify` and "
                "be recorded by the next commit: move such files out of the directory first"
            )
        if is_rollback and (exposed or _is_ignore_file_retained(directory, working)):
            preserved.add(IGNORE_FILE)
    # A file that became ignored, and that the target tracks with the bytes that it still has.
    created = changed - working.files.keys() if is_rollback else set()
    preserved.update(path for path in created if os.path.lexists(directory / path) and is_on_disk(after, path))
    return preserved | (set(find_omitted_files(directory, working)) & (changed - after.files.keys()))


def list_for_restore(resolver: ContentResolver) -> CheckpointListing:
    """List the directory under the patterns that are in force after a restore, so that it moves no ignored file.

    Raises:
        Refused: An unrecorded change to `.ledgerignore` is all that hides some files.
    """
    directory, recorded = resolver.directory, resolver.state
    patterns = _read_patterns(resolver, recorded)
    if patterns == read_ignore_file(directory) or _is_ignore_file_retained(directory, recorded):
        return list_checkpoint(directory)
    if exposed := _find_exposed_paths(directory, patterns, recorded):
        raise Refused(
            f"only an unrecorded change to {IGNORE_FILE} hides {exposed[0]}, which a restore would move aside: "
            f"record the change with `ledger commit`, or remove {IGNORE_FILE}"
        )
    return read_headers(directory, scan_directory(directory, patterns).files)
