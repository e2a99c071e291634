"""The methods of `Ledger` that put revisions into the store and take them out."""

__lazy_modules__ = ["ledger.operations", "ledger.operations.factors", "ledger.operations.pruning"]

from collections.abc import Iterable

from ledger.api.reader import LedgerReader
from ledger.core.records import Record
from ledger.core.segments import Json
from ledger.operations import commits
from ledger.operations.factors import TensorFactors, read_factors
from ledger.operations.pruning import PruneResult, prune_revisions
from ledger.storage.history import Revision
from ledger.utils.paths import StrPath


class LedgerStorage(LedgerReader):
    def commit(
        self,
        message: str,
        source: StrPath | None = None,
        *,
        irreversible: bool = False,
        details: Json | None = None,
        files: Iterable[StrPath] | None = None,
    ) -> Record | None:
        """Record what another tool changed.

        Args:
            message: The record's public message.
            source: A directory or Hub id to copy the files from. By default, the working files are recorded.
            irreversible: Commit even if the previous bytes are unavailable.
            details: Public JSON values to sign with the record. With any, a record is made even if nothing differs.
            files: Copy only these paths of `source`. The other tracked files stay, except weights that these replace.

        Returns:
            The new record, or None if nothing differs.

        Raises:
            UsageError: `details` isn't JSON or has a reserved key, or `source` lacks one of `files`.
            FormatError: The files can't be tracked.
            Refused: The change couldn't be rolled back, or would overwrite unrecorded changes.
        """
        with self._sessions.open_write() as session:
            return commits.commit_directory(session, message, source, irreversible, details, files)

    def prune(
        self,
        revisions: Revision | Iterable[Revision] = (),
        message: str | None = None,
        *,
        keep_last: int | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> "PruneResult":
        """Drop the bytes of revisions for good, in a signed record. Their records, digests and attachments stay.

        It also removes the bytes of earlier prunes, such as an interrupted one or a collaborator's.

        Args:
            revisions: A revision or several. A string may be a range, `FIRST..LAST`, which includes both.
            message: The record's public message.
            keep_last: Also prune all but this many of the newest changes, revision 0 and the protected revisions.
            force: Prune protected revisions too: the tagged ones, and the anchor of the installed edits.
            dry_run: Only return the revisions that would be pruned.

        Returns:
            The revisions, the record (None if there were none), and the store's freed and remaining bytes.

        Raises:
            Refused: One of `revisions` is the current one, or is protected.
        """
        with self._sessions.open_read() if dry_run else self._sessions.open_write() as session:
            return prune_revisions(session, revisions, keep_last, message, force, dry_run)

    def factors(self, base: Revision = None, rev: Revision = None) -> "dict[str, TensorFactors]":
        """Read the low-rank factors that `Change.update` and the hints of `Change.write` left in the store.

        Args:
            base: The old revision. By default, the one before the last change up to `rev`.
            rev: The new revision.

        Returns:
            The factors by stored name. A changed tensor is absent if it had any other change in between, if its
            factors would take half its size, or if it was stored whole to end a long series.
        """
        with self._sessions.open_read() as session:
            return read_factors(session, base, rev)
