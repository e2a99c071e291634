"""New directories made from a revision: a plain checkout, and a published copy that carries the chain."""

import json
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY, is_git_file
from ledger.core.state import State
from ledger.formats.output_directory import create_directory
from ledger.formats.training_state import OMITTED_LIST, is_training_state
from ledger.operations.status import warn_of_unrecorded_changes
from ledger.signing.heads import remember_head
from ledger.storage.history import Revision
from ledger.storage.layout import DATABASE
from ledger.storage.resolver import ContentResolver
from ledger.transaction.session import Session
from ledger.transaction.writer import write_segments
from ledger.utils.durable import copy_file, create_file, get_common_mode, write_file
from ledger.utils.paths import StrPath, require_outside


def check_out_revision(session: Session, destination: StrPath, revision: Revision) -> Path:
    target, state = require_outside(session.directory, destination), session.history.get_state(revision)
    with session.explain_pruned(revision), create_directory(target) as partial:
        _write_state(session.resolver, state, partial)
    return target


def publish_directory(session: Session, destination: StrPath, training_state: bool = False) -> Path:
    target, files = require_outside(session.directory, destination), session.state.files
    warn_of_unrecorded_changes(session, "the published copy")
    rules = session.resolver.get_loader_rules(session.state)
    omitted = [] if training_state else [path for path in files if is_training_state(path, rules)]
    published = State(files[path] for path in files.keys() - set(omitted))
    with create_directory(target) as partial:
        _write_state(session.resolver, published, partial)
        (partial / LEDGER_DIRECTORY).mkdir()
        if omitted:
            write_file(partial / OMITTED_LIST, [json.dumps(omitted).encode()])
        copy_file(session.database.path, partial / DATABASE)
    remember_head(target, session.history.head_reference)
    return target


def _write_state(resolver: ContentResolver, state: State, directory: Path) -> None:
    for path, file in state.files.items():
        if is_git_file(path) and resolver.find_verified(file.blob) is None:
            continue  # An upload rewrote it, and this copy has no store.
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        permission_sources = (
            [resolver.directory / path] if path in resolver.state.files else resolver.list_weight_paths()
        )
        with create_file(directory / path, get_common_mode(permission_sources) | 0o600) as fd:
            write_segments(fd, resolver.list_segment_offsets(file), resolver)
