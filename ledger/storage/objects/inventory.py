"""Which revisions the store lacks bytes of, judged by the objects' names. `verify --deep` reads them."""

import os
from contextlib import suppress
from pathlib import Path

from ledger.core.chain import ChainResult
from ledger.core.records import Record
from ledger.core.segments import Location, split_moves
from ledger.storage.objects.local_store import LocalObjectStore


class StoreInventory:
    """Receives the records oldest first, and keeps only what is absent from the store."""

    def __init__(self, directory: Path) -> None:
        self._store = LocalObjectStore(directory)
        self.has_store = os.path.isdir(self._store.root)
        self._is_readable = not self.has_store or os.access(self._store.root, os.R_OK | os.X_OK)
        self._first_revisions: dict[Location, int] = {}
        self._absent: list[tuple[str, int, int]] = []
        """Each absent digest, with the range of the revisions that held it."""

    def add_record(self, record: Record) -> None:
        with suppress(OSError):  # The store may be closed to an auditor.
            for part in split_moves(record.changes) if self._is_readable else ():
                start = self._first_revisions.get(part.location, 0)
                if record.number:
                    self._first_revisions[part.location] = record.number
                if part.before and part.before.size and not self._store.contains(part.before.sha256):
                    self._absent.append((part.before.sha256, start, record.number))

    def find_unrestorable(self, chain: ChainResult) -> int | None:
        """The newest unpruned revision with bytes that neither the store nor the working files list."""
        if not self._absent or chain.state is None:
            return None
        working = {segment.sha256 for segment in chain.state.iter_segments()}
        ranges = {(start, stop) for digest, start, stop in self._absent if digest not in working}
        newest = (next((n for n in reversed(range(*bounds)) if n not in chain.pruned), None) for bounds in ranges)
        return max((number for number in newest if number is not None), default=None)
