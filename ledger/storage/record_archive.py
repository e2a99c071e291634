"""The store's copy of every record ever committed in a directory, whichever database git has checked out since."""

import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from ledger.core.chain import RecordRow, read_record
from ledger.core.records import Record
from ledger.core.signed import SignedDocument
from ledger.errors import FormatError, IntegrityError
from ledger.storage.layout import RECORDS, locate_store
from ledger.utils.durable import sync_paths, write_file

_FILE_NAME = re.compile(r"([0-9]+)-([0-9a-f]{64})\.json")


class RecordArchive:
    """One signed document for each record. A record is added only after its predecessor."""

    def __init__(self, directory: Path) -> None:
        self.path = locate_store(directory) / RECORDS

    def _locate_record(self, record: Record) -> Path:
        return self.path / f"{record.number}-{record.digest}.json"

    def _list_files(self) -> Iterator[re.Match[str]]:
        return filter(None, (_FILE_NAME.fullmatch(path.name) for path in self.path.glob("*.json")))

    def is_empty(self) -> bool:
        return next(self._list_files(), None) is None

    def add_record(self, record: Record) -> None:
        write_file(self._locate_record(record), [record.signed.to_text()])

    def remove_record(self, record: Record) -> None:
        """Remove a record whose commit is being retracted."""
        self._locate_record(record).unlink(missing_ok=True)
        sync_paths(self.path)

    def add_missing_records(self, newest_first: Iterable[Record]) -> None:
        """Add what a kill, a migration or `git pull` left in the database alone."""
        missing = list(takewhile(lambda record: not self._locate_record(record).exists(), newest_first))
        for record in reversed(missing):
            self.add_record(record)

    def repair_records(self, records: Iterable[Record]) -> None:
        """Rewrite each copy of `records` that is missing or damaged."""
        for record in records:
            path = self._locate_record(record)
            if not path.is_file() or path.read_bytes() != record.signed.to_text():
                self.add_record(record)

    def read_document(self, number: int, digest: str) -> SignedDocument | None:
        """The unverified copy of that record."""
        with suppress(OSError, FormatError):
            return SignedDocument.from_text((self.path / f"{number}-{digest}.json").read_bytes(), "it")
        return None

    def read_records(self, excluded: Container[str] = ()) -> Iterator[Record]:
        """The copies whose digest isn't `excluded`, in no order. Each has a valid signature, of any key."""
        for match in (match for match in self._list_files() if match[2] not in excluded):
            path = self.path / match[0]
            try:
                signed = SignedDocument.from_text(path.read_bytes(), "it")
                record = read_record(RecordRow(int(match[1]), match[2], signed), ())
            except (FormatError, IntegrityError) as error:
                raise IntegrityError(f"can't read the store's copy of a record, {path}: {error}") from None
            yield record
