"""From a plan to a signed record: store the bytes, derive the provenance, sign, and call the writer."""

import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ledger.core.certificates import build_copy_certificate
from ledger.core.chain import RecordRow, read_record
from ledger.core.changes import Changed
from ledger.core.records import ENDORSE, MAX_RESIDENT_SIZE, ROLLBACK, Record
from ledger.core.segments import Blob, Difference, Json, Location, Tensor, compute_sha256, split_moves
from ledger.core.signed import FORMAT, SignedDocument, encode_canonical, get_key_id
from ledger.errors import LedgerError
from ledger.signing.heads import Head, remember_head
from ledger.signing.keys import get_author
from ledger.storage.resolver import ContentResolver
from ledger.storage.working_tree import find_preserved_paths
from ledger.transaction.archiver import RevisionArchiver
from ledger.transaction.hooks import run_commit_hooks
from ledger.transaction.journal import Journal
from ledger.transaction.plan import CommitPlan
from ledger.transaction.revision_checks import prepare_revision
from ledger.transaction.session import Session
from ledger.transaction.writer import FileWriter
from ledger.utils.content import SMALL_SIZE, Bytes, Spool

SALT_SIZE = 16
"""Random bytes before each attachment, so that a short private text can't be guessed from its public digest."""


def commit_plan(session: Session, plan: CommitPlan) -> Record:
    before, signer = session.state, session.keyring.load_signing_key()
    encode_canonical({"message": plan.message, "details": plan.details})  # Refused now, before anything is stored.
    resolver, working = ContentResolver(session.directory, before, plan.contents), plan.working or before
    is_revert = plan.kind in (ROLLBACK, ENDORSE)
    if plan.kind == "commit" or (not is_revert and plan.after.digest != before.digest):
        after, details = prepare_revision(resolver, plan.after, bind_base=plan.kind == "commit")
        plan = replace(plan, after=after, details={**plan.details, **details})
    differences = before.differences(plan.after)
    preserved = find_preserved_paths(resolver, working, plan.after, is_rollback=is_revert)
    writer = FileWriter(
        resolver, working, plan.after, salvage=plan.salvage, preserved=preserved, fingerprints=plan.fingerprints
    )
    if plan.working is None:
        writer.check_working_files()
    writer.require_no_inner_links()
    run_commit_hooks(session.directory, plan.after.digest, differences)
    journal = Journal(session.directory)
    try:
        with closing(Spool(resolver.store.root)) as spool:
            resolver.store.restrict_access(map(session.directory.joinpath, {p.file for p in split_moves(differences)}))
            archiver = RevisionArchiver(resolver, plan, differences)
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(archiver.store_old_segments)
                if sum(item.before.size for item in differences if item.before) <= SMALL_SIZE * len(differences):
                    future.result()  # With small tensors, two threads would only contend for the interpreter.
                built = writer.stage_files(spool)
                future.result()
            if plan.working is not None and not plan.salvage:
                built = {path: session.directory / path for path in plan.after.files}
            resolver.store.restrict_access(built.values())
            archiver.store_packs(built)
            changes = archiver.store_new_segments(_derive_certificates(session, plan, differences))
            fields = _build_record_fields(session, plan, changes, _store_attachments(resolver, plan.attachments))
            record = _sign_record(fields, signer)
            resolver.store.flush()
            writer.commit_record(session.database, record, before)
    except BaseException:
        with suppress(OSError, LedgerError):  # The first error is the cause. `verify` reports what stays unrecovered.
            journal.recover_transaction(session.database.get_digest)
        raise
    head_reference = Head(record.digest, 0, record.digest) if session.is_new else session.history.head_reference
    head_reference = Head(
        head_reference.first, record.number, record.digest, sorted({*head_reference.signers, record.key})
    )
    try:
        journal.recover_transaction(session.database.get_digest)
        remember_head(session.directory, head_reference)
    except OSError as error:  # To raise would tell the caller that a committed change had failed.
        logging.getLogger("ledger").warning("Record %d is committed. Run `ledger recover`: %s", record.number, error)
    return record


def _sign_record(fields: Json, signer: Ed25519PrivateKey) -> Record:
    """The record as a reader will parse it. A large one's changes are parsed only when they are asked for."""
    signed = SignedDocument.sign("record", fields, signer)
    if len(signed.body) <= MAX_RESIDENT_SIZE:
        return read_record(RecordRow(fields["number"], signed.digest, signed), ())
    summary = json.loads(encode_canonical(fields | {"tensors": []}))
    summary |= {"tensors": fields["tensors"], "format": FORMAT, "key": get_key_id(signer.public_key())}
    return Record.from_json(summary, signed, partial(SignedDocument, signed.body, signed.signature))


def _build_record_fields(
    session: Session, plan: CommitPlan, changes: Sequence[Changed], attachments: dict[str, str]
) -> Json:
    head = None if session.is_new else session.history.head
    return {
        "number": head.number + 1 if head else 0,
        "previous": head.digest if head else None,
        "kind": plan.kind,
        "message": plan.message,
        "time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "author": get_author(),
        "state_before": session.state.digest,
        "state": plan.after.digest,
        "tensors": [change.to_json() for change in changes if change.name is not None],
        "files": [change.to_json() for change in changes if change.name is None],
        "details": plan.details,
        "attachments": attachments,
    }


def _store_attachments(resolver: ContentResolver, attachments: Mapping[str, bytes]) -> dict[str, str]:
    digests = {}
    for name, data in attachments.items():
        salted = secrets.token_bytes(SALT_SIZE) + data
        digests[name] = compute_sha256(salted)
        resolver.store.add_segment(Blob(name, len(salted), digests[name], is_header=False), Bytes(salted))
    return digests


def _derive_certificates(session: Session, plan: CommitPlan, differences: Sequence[Difference]) -> dict[Location, Json]:
    """The plan's certificates, and one for each tensor whose bytes another tensor held in the state before."""
    certificates = dict(plan.certificates)
    uncertified = [
        difference.after
        for difference in differences
        if isinstance(difference.after, Tensor) and difference.location not in certificates
    ]
    if session.is_new:
        return certificates
    files = session.state.files.values()
    # A few new digests are looked for in the unparsed entries, which spares a large checkpoint from parsing them all.
    if len(uncertified) < 64:
        files = {
            file.path: file for file in files if any(t.sha256.encode() in file.entry for t in uncertified)
        }.values()
    existing: dict[object, Tensor] = {}
    for tensor in (tensor for file in files for tensor in file.tensors.values()):
        existing[tensor.value] = existing[tensor.name, tensor.value] = tensor
    for tensor in uncertified:
        if source := existing.get((tensor.name, tensor.value)) or existing.get(tensor.value):
            certificates[tensor.file, tensor.name] = build_copy_certificate(source, session.history.head.number)
    return certificates
