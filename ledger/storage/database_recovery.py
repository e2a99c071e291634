"""Rebuilds a missing database from the store's copy of the records."""

from collections.abc import Container, Sequence
from pathlib import Path

from ledger.core.chain import RecordRow, check_chain
from ledger.core.records import Record
from ledger.core.segments import Blob
from ledger.errors import IntegrityError
from ledger.formats.checkpoint import list_checkpoint
from ledger.signing.heads import read_remembered_head
from ledger.storage.database import Database
from ledger.storage.record_archive import RecordArchive


def rebuild_database(directory: Path, trusted: Container[str], revoked: Container[str]) -> None:
    """Write the database of the newest chain in the store. The caller holds the write lock.

    Raises:
        IntegrityError: The copies don't form a chain that `trusted` or `revoked` keys signed.
    """
    copies = {record.digest: record for record in RecordArchive(directory).read_records()}
    records = [_select_head(directory, sorted(copies.values(), key=lambda record: (record.number, record.time)))]
    while records[-1].previous in copies:
        records.append(copies[records[-1].previous])
    records.reverse()
    chain = check_chain((RecordRow(record.number, record.digest, record.signed) for record in records), trusted)
    # `endorse` needs a database, so a revoked key doesn't prevent the rebuild.
    findings = [f for f in chain.findings if f.code != "untrusted_key"]
    findings = findings or [f for f in chain.findings if records[f.record or 0].key not in revoked]
    if findings or chain.state is None:
        raise IntegrityError(f"can't rebuild the database from the store: {findings[0].message}")
    Database.for_directory(directory).create(records, chain.state)


def _select_head(directory: Path, records: Sequence[Record]) -> Record:
    """Of `records`, oldest first, the newest that follows the remembered head. Among branches, the files decide."""
    remembered = read_remembered_head(directory)
    candidates: dict[str | None, Record] = {}
    for record in records:
        if record.previous in candidates or (remembered and record.digest == remembered.digest):
            candidates[record.digest] = record
    ordered = list(candidates.values()) or records
    if len({record.state for record in ordered}) == 1:
        return ordered[-1]
    blobs = (change.after for record in records for change in record.files if isinstance(change.after, Blob))
    working = list_checkpoint(directory).keep_whole(blob.file for blob in blobs if not blob.is_header).scan()[0].digest
    return next((record for record in reversed(ordered) if record.state == working), ordered[-1])
