"""Measures the differences between two sides."""

__lazy_modules__ = ["ledger.formats.hub", "ledger.operations.diff.json_keys"]

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from ledger.core.numerics.drift import count_new_nonfinite, is_numeric, measure_drift
from ledger.core.paths import is_git_file
from ledger.core.records import Record
from ledger.core.segments import Difference, Json, Segment, Tensor
from ledger.core.state import State
from ledger.formats.directory_scan import resolve_tracked_directory
from ledger.formats.hub import locate_model
from ledger.operations.diff.entries import DiffEntry
from ledger.operations.diff.json_keys import MAX_JSON_SIZE, list_changed_keys
from ledger.operations.diff.result import Diff
from ledger.operations.diff.sides import DiffSide, DirectorySide, RevisionSide
from ledger.storage.history import Revision
from ledger.transaction.session import Session, SessionFactory
from ledger.utils.content import BLOCK_SIZE, Content, map_with_progress
from ledger.utils.paths import StrPath


def diff_revisions(session: Session, base: Revision, target: Revision) -> Diff:
    record = session.history.get_record(target)
    previous = session.history.find_revision_before_change(record)
    old = RevisionSide(session, previous if base is None else base)
    result = compare_sides(old, RevisionSide(session, record.number))
    if previous < record.number and any(entry.tensors and not entry.numeric_drift for entry in result):
        _use_recorded_drifts(result, session.history.get_record(previous + 1))
    return result


def _use_recorded_drifts(entries: list[DiffEntry], record: Record) -> None:
    """Where the bytes are unavailable, take the drift that `record` measured between the same digests."""
    drifts = {(change.before, change.after): change.drift for change in record.tensors}
    for index, entry in enumerate(entries):
        drift = drifts.get((entry.before, entry.after))
        if drift and drift["type"] == "numeric" and not entry.numeric_drift:
            entries[index] = replace(entry, drift=drift, new_nonfinite=entry.new_nonfinite if drift["nonfinite"] else 0)


def diff(
    source: StrPath, against: StrPath, *, base: Revision = None, rev: Revision = None, keys: Iterable[StrPath] = ()
) -> Diff:
    """Compare two models, tracked or not. Training state and ignored files in a directory aren't compared.

    Args:
        source: The new side: a directory, or a Hub id (`org/name` or `org/name@commit`).
        against: The old side, likewise.
        base: A revision of `against` to compare in place of its files.
        rev: A revision of `source` to compare in place of its files.
        keys: Public key files to trust in addition to the user's.

    Returns:
        Each tensor or file that differs, with its measured drift.

    Raises:
        UsageError: A side can't be found, or has no such revision.
        FormatError: A side has no weights, or a malformed file.
    """
    trusted_keys = tuple(keys)
    with ExitStack() as stack:

        def open_side(model: StrPath, revision: Revision, other: DiffSide | None = None) -> DiffSide:
            directory, label = locate_model(model)[0], os.fspath(model)
            if revision is None:
                return DirectorySide(directory, label, other.state if other else State())
            sessions = SessionFactory(resolve_tracked_directory(directory), trusted_keys)
            return RevisionSide(stack.enter_context(sessions.open_read(inspecting=True)), revision, label)

        if base is None and rev is not None:
            new = open_side(source, rev)
            return compare_sides(open_side(against, base, new), new)
        old = open_side(against, base)
        return compare_sides(old, open_side(source, rev, old))


def compare_sides(old: DiffSide, new: DiffSide) -> Diff:
    def get_size(difference: Difference) -> int:
        return sum(segment.size for segment in (difference.before, difference.after) if segment)

    differences = sorted(_iter_differences(old, new), key=lambda item: (item.file, item.name or ""))
    measured = map_with_progress("Comparing", lambda item: _measure_entry(item, old, new), differences, get_size)
    entries = _mark_dropped([entry for entry in measured if entry], new)
    return Diff(entries, old.label, new.label, sum(len(file.tensors) for file in new.state.files.values()))


def _iter_differences(old: DiffSide, new: DiffSide) -> Iterator[Difference]:
    """A tensor that left a component which still exists was removed, even if another component has its name."""
    components = {posixpath.dirname(path) for path, file in new.state.files.items() if file.blob.is_header}
    has_directory = isinstance(old, DirectorySide) or isinstance(new, DirectorySide)
    for difference in old.state.differences(new.state):
        origin = posixpath.dirname((difference.before or difference).file)
        if origin != posixpath.dirname(difference.file) and origin in components:
            yield from difference.split_move()
        elif not (has_directory and is_git_file(difference.file)):
            yield difference


def _measure_entry(difference: Difference, old: DiffSide, new: DiffSide) -> DiffEntry | None:
    """Return None if the sides turn out equal. Each pass follows the last at once, so the disk is read once."""
    before, after = difference.before, difference.after
    if isinstance(old, DirectorySide) and isinstance(new, DirectorySide) and before and after:
        is_alike = replace(before, sha256="") == replace(after, sha256="")
        if is_alike and _has_same_bytes(old.find_content(before), new.find_content(after)):
            return None
    before, after = before and old.add_digest(before), after and new.add_digest(after)
    if before == after:
        return None
    entry = DiffEntry(difference.file, difference.name, before, after, drift=measure_drift(difference, None, None))
    if after is None:
        return entry
    if not isinstance(after, Tensor):
        return replace(entry, keys=_find_changed_keys(before, after, old, new))
    if entry.has_same_values:
        zero_drift = {"type": "numeric", "changed": 0, "nonfinite": 0, "max_abs": 0.0, "l2": 0.0, "relative": 0.0}
        return replace(entry, drift=zero_drift) if is_numeric(entry) else entry
    if (new_content := new.find_content(after)) is None:
        return replace(entry, new_nonfinite=None)
    old_content = old.find_content(before) if before else None
    entry = replace(entry, drift=measure_drift(entry, old_content, new_content))
    if entry.numeric_drift and not entry.numeric_drift["nonfinite"]:
        return entry
    return replace(entry, new_nonfinite=count_new_nonfinite(entry, old_content, new_content))


def _has_same_bytes(first: Content, second: Content) -> bool:
    ranges = ((offset, min(BLOCK_SIZE, first.size - offset)) for offset in range(0, first.size, BLOCK_SIZE))
    return all(first.read(*block) == second.read(*block) for block in ranges)


def _find_changed_keys(before: Segment | None, after: Segment, old: DiffSide, new: DiffSide) -> list[Json] | None:
    if before is None or not after.file.lower().endswith(".json") or max(before.size, after.size) > MAX_JSON_SIZE:
        return None
    old_content, new_content = old.find_content(before), new.find_content(after)
    if old_content is None or new_content is None:
        return None
    return list_changed_keys(old_content.read_all(), new_content.read_all())


def _mark_dropped(entries: list[DiffEntry], new: DiffSide) -> list[DiffEntry]:
    """Tell renamed tensors from dropped ones, and find where a dropped tensor's values remain."""
    removed = {i: e.before for i, e in enumerate(entries) if isinstance(e.before, Tensor) and e.after is None}
    if not removed:
        return entries
    created = defaultdict(list)
    for entry in reversed(entries):
        if isinstance(entry.after, Tensor) and entry.before is None:
            created[posixpath.dirname(entry.file), entry.after.value].append(entry.name)
    dropped = {}
    for index, tensor in removed.items():
        if names := created.get((posixpath.dirname(tensor.file), tensor.value)):
            entries[index] = replace(entries[index], same_as=names.pop())
        else:
            dropped[index] = tensor
    specs, hashed = {tensor.value[:2] for tensor in dropped.values()}, {e.location: e.after for e in entries}
    candidates = [tensor for tensor in new.state.tensors() if tensor.value[:2] in specs]
    segments = map_with_progress(
        "Hashing", lambda t: hashed.get((t.file, t.name)) or new.add_digest(t), candidates, lambda t: t.size
    )
    remaining = {segment.value: segment.name for segment in segments if isinstance(segment, Tensor)}
    for index, tensor in dropped.items():
        entries[index] = replace(entries[index], dropped=True, same_as=remaining.get(tensor.value))
    return entries
