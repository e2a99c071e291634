"""`gc`: the store's size, and the removal of caches and of what interrupted changes left behind."""

import os
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY
from ledger.core.pruning import find_pruned_digests
from ledger.core.records import Record
from ledger.core.segments import Segment
from ledger.core.signed import get_key_id
from ledger.storage.layout import CACHE, OBJECTS, PACKS, SALVAGE, locate_store
from ledger.storage.objects.compaction import add_bases, detach_objects, remove_unneeded
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.storage.record_archive import RecordArchive
from ledger.storage.store_setup import read_inherited_digests
from ledger.transaction.session import Session
from ledger.utils.durable import PARTIAL_PREFIX
from ledger.utils.notebook import Displayable
from ledger.utils.text import format_size, format_table


@dataclass(frozen=True)
class GarbageCollectionResult(Displayable):
    """Sizes in bytes."""

    freed: int
    store: int
    database: int
    salvage: int
    """Files that `restore` moved aside. They hold unrecorded bytes, so only their owner deletes them."""

    def __str__(self) -> str:
        return "\n".join(format_table((name, format_size(value)) for name, value in vars(self).items()))


def collect_garbage(session: Session) -> GarbageCollectionResult:
    directory, root, history = session.directory, locate_store(session.directory), session.history
    archive, records = RecordArchive(directory), [*history.iter_records()][::-1]
    archive.repair_records(records)
    # This finishes the user's own interrupted prune. A collaborator's takes no bytes from here until `prune` is run.
    pruned = history.get_pruned_revisions()
    own_key = get_key_id(session.keyring.load_signing_key().public_key()) if pruned else None
    size = measure_store(directory)
    sweep_store(directory, records, {revision for revision, number in pruned.items() if records[number].key == own_key})
    parents = (directory / LEDGER_DIRECTORY, root, archive.path)
    garbage = [*_list_files(root / CACHE), *(path for parent in parents for path in parent.glob(f"{PARTIAL_PREFIX}*"))]
    remaining = measure_store(directory)
    freed = _sum_sizes(garbage) + max(0, size - remaining)
    for path in garbage:
        path.unlink()
    database_size = session.database.path.stat().st_size
    return GarbageCollectionResult(freed, remaining, database_size, _sum_sizes(_list_files(root / SALVAGE)))


def sweep_store(directory: Path, records: Sequence[Record], pruned: Set[int]) -> None:
    """Delete the objects that no record names, and those that only the `pruned` revisions of `records` need.

    `records` is the database's chain, oldest first. The store's other records are those of other git branches. All
    their revisions remain, and so does the one at which each branch starts.
    """
    store, numbers = LocalObjectStore(directory), {record.digest: record.number for record in records}
    originals = {record.rebased_from.get("digest") for record in records if record.rebased_from}
    foreign: dict[str, Segment] = {}
    referenced = read_inherited_digests(store.root)
    for record in RecordArchive(directory).read_records(excluded=numbers):
        referenced.update(record.attachments.values(), segments := _collect_segments([record]))
        if record.digest not in originals:  # A pull signed this one again, and its copy decides.
            foreign |= segments
            pruned = pruned - {numbers.get(record.previous or "")}
    dropped = find_pruned_digests(records, pruned) - foreign.keys()
    retained = {d: segment for d, segment in (_collect_segments(records) | foreign).items() if d not in dropped}
    referenced.update(retained, *(record.attachments.values() for record in records))
    if dropped:
        detach_objects(store, retained, dropped)
    remove_unneeded(store, add_bases(store, referenced - dropped), dropped)


def _collect_segments(records: Iterable[Record]) -> dict[str, Segment]:
    changes = (change for record in records for change in record.changes)
    return {side.sha256: side for change in changes for side in (change.before, change.after) if side}


def measure_store(directory: Path) -> int:
    return _sum_sizes(path for name in (OBJECTS, PACKS) for path in _list_files(locate_store(directory) / name))


def _list_files(directory: Path) -> list[Path]:
    return (
        []
        if directory.is_symlink()
        else [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]
    )


def _sum_sizes(paths: Iterable[Path]) -> int:
    return sum(path.lstat().st_size for path in paths)
