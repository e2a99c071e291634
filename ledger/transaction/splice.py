"""Commits records that are signed already, as a pull does: one transaction, and one step of the working files."""

from collections.abc import Sequence
from contextlib import closing, suppress

from ledger.core.paths import is_git_file
from ledger.core.records import Record
from ledger.core.segments import split_moves
from ledger.core.state import State
from ledger.errors import LedgerError
from ledger.signing.heads import Head, remember_head
from ledger.storage.working_tree import find_preserved_paths
from ledger.transaction.archiver import RevisionArchiver
from ledger.transaction.hooks import run_commit_hooks
from ledger.transaction.journal import Journal
from ledger.transaction.plan import CommitPlan
from ledger.transaction.session import Session
from ledger.transaction.writer import FileWriter
from ledger.utils.content import Spool


def splice_records(session: Session, records: Sequence[Record], after: State, replaced: Sequence[Record] = ()) -> None:
    """Put `records`, a verified chain that leads to `after`, in place of the newest records, `replaced`.

    The store must hold the new bytes. It keeps its copies of the replaced records.
    """
    directory, resolver, before, head = session.directory, session.resolver, session.state, records[-1]
    differences = before.differences(after)
    preserved = find_preserved_paths(resolver, before, after, is_rollback=False)
    git_files = (file for path, file in after.files.items() if is_git_file(path))
    preserved |= {file.path for file in git_files if resolver.find_verified(file.blob) is None}
    writer = FileWriter(resolver, before, after, preserved=preserved)
    writer.check_working_files()
    writer.require_no_inner_links()
    run_commit_hooks(directory, after.digest, differences)
    known = Head(records[0].digest, 0, records[0].digest) if session.is_new else session.history.head_reference
    journal = Journal(directory)
    try:
        with closing(Spool(resolver.store.root)) as spool:
            resolver.store.restrict_access(directory / part.file for part in split_moves(differences))
            RevisionArchiver(resolver, CommitPlan(head.kind, head.message, after), differences).store_old_segments()
            writer.stage_files(spool)
            resolver.store.flush()
            if replaced:  # After a kill the database holds either chain, and only the fork is in both.
                fork = session.history.get_record(replaced[0].number - 1)
                remember_head(directory, Head(known.first, fork.number, fork.digest, known.signers))
            writer.commit_record(session.database, head, before, records[:-1], replaced)
    except BaseException:
        with suppress(OSError, LedgerError):  # The first error is the cause.
            journal.recover_transaction(session.database.get_digest)
            if replaced and session.database.get_digest(known.number) == known.digest:
                remember_head(directory, known)
        raise
    journal.recover_transaction(session.database.get_digest)
    signers = {*known.signers, *(record.key for record in records)}
    remember_head(directory, Head(known.first, head.number, head.digest, sorted(signers)))
