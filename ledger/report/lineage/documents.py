"""Writes a lineage for auditors' tools: a CycloneDX BOM, and an in-toto statement whose predicate is that BOM."""

import hashlib
import json
from contextlib import ExitStack, suppress
from pathlib import Path

from ledger.core.paths import is_git_file
from ledger.core.state import File
from ledger.formats.loader_rules import CONFIG_NAME
from ledger.formats.training_state import is_training_state
from ledger.report.lineage.bom import build_bom, validate_bom
from ledger.report.lineage.graph import Lineage
from ledger.signing.dsse import STATEMENT_TYPE, sign_statement
from ledger.storage.resolver import ContentResolver, create_missing_error
from ledger.transaction.session import Session
from ledger.utils.content import READ_ERRORS, map_parallel
from ledger.utils.durable import replace_atomically, write_file

_PREDICATE_TYPE = "https://cyclonedx.org/bom"


def write_documents(session: Session, lineage: Lineage, bom_path: Path | None, statement_path: Path | None) -> None:
    """Write the documents whose path is given. An error while they are built leaves neither."""
    with ExitStack() as stack, session.explain_pruned(lineage.record):
        # A path or a key that can't be used is refused before the files are hashed.
        partial = {path: stack.enter_context(replace_atomically(path)) for path in (bom_path, statement_path) if path}
        key = session.keyring.load_signing_key() if statement_path else None
        state = session.history.get_state(lineage.record)
        rules = session.resolver.get_loader_rules(state)
        # `publish` leaves training state out, and TensorBoard's file names hold the host's name.
        files = [f for path, f in state.files.items() if not is_git_file(path) and not is_training_state(path, rules)]
        hashed = map_parallel(lambda file: _compute_file_digest(session.resolver, file), files)
        digests = dict(zip((file.path for file in files), hashed, strict=True))
        bom = build_bom(lineage, digests, rules.read_config(CONFIG_NAME))
        validate_bom(bom)
        if bom_path:
            write_file(partial[bom_path], [json.dumps(bom, indent=2).encode(), b"\n"])
        if statement_path and key:
            subjects = [{"name": path, "digest": {"sha256": digest}} for path, digest in digests.items()]
            statement = {"_type": STATEMENT_TYPE, "subject": subjects, "predicateType": _PREDICATE_TYPE}
            envelope = sign_statement(json.dumps(statement | {"predicate": bom}).encode(), key)
            write_file(partial[statement_path], [json.dumps(envelope).encode(), b"\n"])


def _compute_file_digest(resolver: ContentResolver, file: File) -> str:
    """The SHA-256 of a whole file of any revision, from bytes that match the recorded digests of its segments."""
    if not file.blob.is_header:
        return file.blob.sha256
    hasher = hashlib.sha256()
    for segment, _ in resolver.list_segment_offsets(file):
        for candidate in resolver.iter_candidates(segment):
            extended, segment_hasher = hasher.copy(), hashlib.sha256()
            with suppress(*READ_ERRORS):
                for block in candidate.iter_blocks():
                    extended.update(block)
                    segment_hasher.update(block)
            if segment_hasher.hexdigest() == segment.sha256:
                hasher = extended
                break
        else:
            raise create_missing_error(segment)
    return hasher.hexdigest()
