"""The ledger of one tracked directory, as the Python API presents it."""

__lazy_modules__ = [
    "ledger.operations",
    "ledger.operations.model_signature",
    "ledger.report.page",
    "ledger.transaction.change",
    "ledger.transaction.plan",
]

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ledger.api.lineage import LedgerLineage
from ledger.api.remotes import LedgerRemotes
from ledger.api.storage import LedgerStorage
from ledger.core.records import RESERVED_KINDS, Record
from ledger.core.segments import Json
from ledger.errors import StaleHead, UsageError
from ledger.operations import garbage_collection, patches, revisions, sharing
from ledger.operations.model_signature import sign_model
from ledger.report.page import write_report
from ledger.signing.heads import remember_head
from ledger.storage.history import Revision
from ledger.storage.layout import DATABASE, FORMAT_1_STORE_DATA, locate_store
from ledger.storage.store_setup import is_store_exposed
from ledger.transaction.change import Change, open_change
from ledger.transaction.journal import is_interrupted, locate_salvage
from ledger.transaction.lock import lock_directory
from ledger.transaction.plan import CommitPlan
from ledger.transaction.session import Session
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath, require_outside


class Ledger(LedgerStorage, LedgerRemotes, LedgerLineage):
    """A tracked directory, from `ledger.open` or `ledger.init`.

    It holds no lock and no copy of the history between calls: each call checks the history as it is then.

    A revision `rev` is a record, its number, 6 or more digits of its digest, a tag or `HEAD`, or any of these with `~N`
    for N records earlier. None is the head. Every method raises UsageError for an unknown revision, and IntegrityError
    for a damaged or untrusted history.
    """

    @contextmanager
    def change(
        self, message: str, *, kind: str = "change", details: Json | None = None, base: Revision = None
    ) -> Iterator[Change]:
        """Record the edits of a `with` block as one record. An exception in the block leaves nothing behind.

        Args:
            message: The record's public message.
            kind: A short lower-case label that isn't reserved.
            details: Public JSON values to sign with the record.
            base: The revision that the change was planned on. By default the head.

        Yields:
            The change. The directory isn't locked during the block.

        Raises:
            StaleHead: The files changed after `base`, or during the block.
            IntegrityError: A tensor or file to be changed has an unrecorded change.
        """
        if kind in RESERVED_KINDS or not re.fullmatch("[a-z][a-z0-9_-]{0,31}", kind) or not isinstance(message, str):
            raise UsageError(f"a change needs a message, and a short lower-case kind other than {RESERVED_KINDS}")
        with self._sessions.open_write() as session:
            planned, state = session.history.get_record(base), session.state
            _require_current(session, planned)
            session.keyring.load_signing_key()
        with open_change(self.folder, state, locate_store(self.folder), dict(details or {})) as change:
            yield change
            with self._sessions.open_write() as session:
                _require_current(session, planned)
                change._commit(session, CommitPlan(kind, message, state))

    def rollback(self, to: Revision = None, message: str | None = None) -> Record | None:
        """Undo the newest change that is still in force, or go to any revision.

        Args:
            to: The revision to go to.
            message: The record's public message.

        Returns:
            The new record, or None if the directory is at `to` already.

        Raises:
            IntegrityError: There are unrecorded changes, an adapter's base changed, or the store lacks the bytes.
            Refused: There is nothing to undo.
        """
        with self._sessions.open_write() as session:
            return revisions.roll_back(session, to, message)

    def endorse(self, rev: Revision, message: str | None = None) -> Record | None:
        """After a key is revoked, vouch for a revision and those before it, and return the files to it.

        Args:
            rev: The revision. Files with unrecorded changes are moved aside (see `salvaged`).
            message: The record's public message.

        Returns:
            The endorsement, or None if the head is that endorsement already.

        Raises:
            UsageError: `rev` is None, or no record needs an endorsement.
            IntegrityError: The history is damaged, or has a key that is neither trusted nor revoked.
        """
        if rev is None:
            raise UsageError(
                "rev is None: name the revision that you vouch for, as the leaked key's holder may have signed the head"
            )
        with self._sessions.open_write(repairing=True) as session:
            return revisions.endorse_revision(session, rev, message)

    def tag(self, name: str, rev: Revision = None, *, move: bool = False) -> Record | None:
        """Name a revision.

        Args:
            name: Up to 100 letters, digits and `./+-_` that don't parse as a number or a digest.
            rev: The revision.
            move: Reassign `name` if it names another revision.

        Returns:
            The new record, or None if `name` names that revision already.

        Raises:
            UsageError: `name` is invalid, or is in use and `move` is false.
            Refused: The revision is pruned.
        """
        with self._sessions.open_write() as session:
            return revisions.tag_revision(session, name, rev, move)

    def restore(self) -> Record | None:
        """Make the working files match the head. The files that this replaces are kept (see `salvaged`).

        Returns:
            The new record, or None if the files match already.

        Raises:
            IntegrityError: The store lacks the bytes.
        """
        with self._sessions.open_write() as session:
            return revisions.restore_files(session)

    def salvaged(self, record: Record) -> Path | None:
        """Return the directory with the files that `record` moved aside, or None if it moved none."""
        path = locate_salvage(self.folder, record.number, record.digest)
        return path if path.is_dir() else None

    def recover(self) -> str | None:
        """Finish or undo an interrupted change, rebuild a missing database, and migrate and guard the store.

        Returns:
            `finished` or `undone` for a change, `rebuilt` for the database, or None if neither was needed.
        """
        directory = self.folder
        store_needs_work = is_store_exposed(directory) or (directory / FORMAT_1_STORE_DATA).is_dir()
        needs_write = (
            is_interrupted(directory)
            or not (directory / DATABASE).exists()
            or (store_needs_work and os.access(directory, os.W_OK))
        )
        with self._sessions.open_write(repairing=True) if needs_write else self._sessions.open_read() as session:
            return session.recovered

    def gc(self) -> garbage_collection.GarbageCollectionResult:
        """Delete caches and unreferenced objects, and return the freed and remaining sizes. No revision is lost."""
        with self._sessions.open_write() as session:
            return garbage_collection.collect_garbage(session)

    def accept_head(self) -> Record:
        """Remember the present history instead of the one seen here before, and return its head."""
        with self._sessions.open_read(check_head=False) as session:
            remember_head(self.folder, session.history.head_reference)
            head = session.history.head
        if is_store_exposed(self.folder):  # A restored backup.
            self.recover()
        return head

    def checkout(self, destination: StrPath, rev: Revision = None) -> Path:
        """Write a revision as an untracked directory.

        Args:
            destination: An absent or empty directory.
            rev: The revision.

        Returns:
            The resolved `destination`.

        Raises:
            UsageError: `destination` isn't empty, or is inside the tracked directory.
        """
        with self._sessions.open_read() as session:
            return sharing.check_out_revision(session, destination, rev)

    def publish(self, destination: StrPath, *, training_state: bool = False) -> Path:
        """Write the current files and the signed chain, without the store.

        Args:
            destination: An absent or empty directory.
            training_state: Include optimizer state and intermediate checkpoints.

        Returns:
            The resolved `destination`.

        Raises:
            UsageError: `destination` isn't empty, or is inside the tracked directory.
        """
        with self._open_verified() as session:
            return sharing.publish_directory(session, destination, training_state)

    def report(
        self,
        output: StrPath,
        *,
        head: StrPath | None = None,
        deep: bool = False,
        donors: Iterable[StrPath] = (),
        facts: bool = False,
        authors: bool = False,
    ) -> Path:
        """Verify, and write a self-contained HTML page. `head`, `deep` and `donors` are passed to `verify`.

        Args:
            output: The file to write, outside the tracked directory.
            facts: Include the private text of edited facts.
            authors: Include the records' authors, which are login names by default.

        Returns:
            The resolved `output`.

        Raises:
            IntegrityError: The directory doesn't verify. No page is written.
        """

        path = require_outside(self.folder, output)
        with lock_directory(self.folder, writing=False):  # So that the page describes the history that was verified.
            verdict = self.verify(head=head, deep=deep, donors=donors).require()
            with self._sessions.open_read(inspecting=True) as session:
                write_report(session, verdict, path, facts, authors)
        return path

    def signed_head(self, output: StrPath | None = None) -> bytes:
        """Sign the head, so that `verify` on another machine detects a truncated history.

        Args:
            output: The file to write, outside the tracked directory.

        Returns:
            The signed document.
        """
        with self._open_verified() as session:
            text = session.history.head_reference.sign(session.keyring.load_signing_key())
        if output is not None:
            write_file(require_outside(self.folder, output), [text])
        return text

    def export(self, output: StrPath, base: Revision = None, rev: Revision = None) -> Json:
        """Write a signed patch.

        Args:
            output: The file to write, outside the tracked directory.
            base: The old revision. By default, the one before the last change up to `rev`.
            rev: The new revision.

        Returns:
            The patch's `path`, its `from` and `to` revisions, and its size in `bytes`.

        Raises:
            UsageError: The revisions have the same state.
        """
        with self._open_verified() as session:
            return patches.export_patch(session, output, base, rev)

    def sign(self, key: StrPath | None = None, output: StrPath | None = None) -> Json:
        """Write an OpenSSF model signature.

        Args:
            key: An ECDSA private key file. By default the user's own.
            output: The file to write. By default `model.sig` in the directory.

        Returns:
            The paths `signature` and `public_key`, and the count of signed `files`.

        Raises:
            IntegrityError: The directory has unrecorded changes.
        """

        with self._open_verified() as session:
            return sign_model(session, key, output)


def _require_current(session: Session, planned: Record) -> None:
    if session.history.head.state != planned.state:
        raise StaleHead(
            f"this change was planned on revision {planned.number}, and the files have changed since "
            f"(the head is now {session.history.head.number}): plan it again"
        )
