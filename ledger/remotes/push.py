"""`push` and `bundle`: upload what a remote lacks, then commit one manifest."""

import logging
import zipfile
from collections.abc import Sequence

from ledger.core.paths import is_git_file
from ledger.core.pruning import find_pruned_digests
from ledger.core.records import Record
from ledger.core.segments import Blob, Segment
from ledger.errors import Refused, UsageError
from ledger.operations.status import warn_of_unrecorded_changes
from ledger.remotes.known_heads import KnownHeads
from ledger.remotes.manifests import (
    MAX_ATTACHMENT_SIZE,
    MAX_RECORD_SIZE,
    RecordEntry,
    RemoteIndex,
    commit_manifest,
    read_index,
)
from ledger.remotes.results import PushResult
from ledger.remotes.transport import BundleWriter, StorageOptions, Transport, find_local_path, open_transport
from ledger.remotes.upload import PackUploader, Upload, plan_uploads
from ledger.storage.resolver import create_missing_error
from ledger.transaction.session import Session
from ledger.utils.content import Bytes, Content, find_verified
from ledger.utils.durable import create_file, get_common_mode, replace_atomically
from ledger.utils.paths import StrPath, require_outside
from ledger.utils.text import escape_text


def push_history(
    session: Session, url: StrPath, *, facts: bool, accept: bool, storage_options: StorageOptions
) -> PushResult:
    if (path := find_local_path(url)) is not None:
        require_outside(session.directory, path)
    with open_transport(url, storage_options, writing=True) as transport:
        known_heads = KnownHeads(transport.url, accept=accept)
        index = read_index(transport)
        known_heads.require_no_rollback(session.history.first, index)
        result = _upload_history(session, transport, index, facts, not known_heads.has_pushed(session.history.first))
    known_heads.remember_head(session.history.first, result.revision, result.head, pushed=result.first_use)
    return result


def write_bundle(session: Session, output: StrPath, *, facts: bool) -> PushResult:
    if (local_path := find_local_path(output)) is None:
        raise UsageError("output must be a local file: copy the bundle to the URL afterwards, or use `ledger push`")
    path = require_outside(session.directory, local_path)
    known_heads = KnownHeads(str(path), accept=True)
    mode = get_common_mode(session.resolver.list_weight_paths()) | 0o600
    with (
        replace_atomically(path) as partial,
        create_file(partial, mode) as fd,
        open(fd, "wb", closefd=False) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        is_first_use = not known_heads.has_pushed(session.history.first)
        result = _upload_history(session, BundleWriter(archive, str(path)), RemoteIndex(), facts, is_first_use)
    known_heads.remember_head(session.history.first, result.revision, result.head, pushed=True)
    return result


def _upload_history(
    session: Session, transport: Transport, index: RemoteIndex, facts: bool, is_first_use: bool
) -> PushResult:
    history = session.history
    records = [*history.iter_records()][::-1]
    _require_fast_forward(transport.url, index, records)
    warn_of_unrecorded_changes(session, escape_text(transport.url))
    segments = _list_missing_segments(session, records, index)
    uploads = plan_uploads(session.resolver, segments, index)
    unavailable = segments.keys() - uploads.keys()
    for segment in session.state.iter_segments() if unavailable else ():
        if segment.sha256 in unavailable and not is_git_file(segment.file):
            raise create_missing_error(segment)

    attachments = {digest for record in records for digest in record.attachments.values()} - index.objects.keys()
    private = _plan_attachments(session, sorted(attachments)) if facts else []
    bodies = [_plan_record(record) for record in records if record.digest not in index.objects]
    entries = [RecordEntry(record.digest, record.signed.signature) for record in records[len(index.records) :]]
    uploader = PackUploader(transport, index)
    has_work = bool(uploads or private or bodies or entries)
    if has_work:
        if is_first_use:
            logging.getLogger("ledger").warning(
                "Earlier weights go to %s too: whoever can read it can rebuild every revision that isn't pruned, "
                "including those that were rolled back. `ledger publish` shares only the current files.",
                escape_text(transport.url),
            )
        transport.prepare_for_push()
        commit_manifest(transport, index, entries, uploader.upload_packs(uploads.values(), private, bodies))
    return PushResult(
        url=transport.url,
        revision=history.head.number,
        head=history.head.digest,
        records=len(entries),
        objects=len(uploads) + len(private),
        bytes=uploader.sent_bytes,
        unavailable=len(unavailable) + (len(attachments) - len(private) if facts else 0),
        withheld=0 if facts else len(attachments),
        first_use=is_first_use and has_work,
    )


def _require_fast_forward(url: str, index: RemoteIndex, records: Sequence[Record]) -> None:
    common_count = index.count_common_records([record.digest for record in records])
    if index.records and not common_count:
        raise Refused(f"the remote {url} holds another ledger: its first record differs")
    if common_count < len(index.records):
        raise Refused(
            f"the remote {url} has records from {common_count} on that this directory lacks: "
            "run `ledger pull`, then push again"
        )


def _list_missing_segments(session: Session, records: Sequence[Record], index: RemoteIndex) -> dict[str, Segment]:
    pruned = find_pruned_digests(records, session.history.get_pruned_revisions())
    segments = (change.after for record in records for change in record.changes if change.after)
    return {s.sha256: s for s in segments if s.size and s.sha256 not in index.objects and s.sha256 not in pruned}


def _plan_blob(description: str, digest: str, content: Content, limit: int) -> Upload:
    if content.size > limit:
        raise Refused(f"{description} has {content.size} bytes; the limit on a remote is {limit}")
    return Upload(Blob(description, content.size, digest, is_header=False), content)


def _plan_record(record: Record) -> Upload:
    return _plan_blob(f"record {record.number}", record.digest, Bytes(record.signed.body), MAX_RECORD_SIZE)


def _plan_attachments(session: Session, digests: Sequence[str]) -> list[Upload]:
    contents = ((digest, find_verified(session.resolver.store.iter_candidates(digest), digest)) for digest in digests)
    return [
        _plan_blob(f"attachment {digest[:12]}", digest, content, MAX_ATTACHMENT_SIZE)
        for digest, content in contents
        if content is not None
    ]
