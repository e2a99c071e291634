"""The method of `Ledger` that traces where a revision came from."""

__lazy_modules__ = [
    "ledger.report.lineage.bom",
    "ledger.report.lineage.documents",
    "ledger.report.lineage.graph",
    "ledger.report.lineage.tracing",
]

from ledger.api.reader import LedgerReader
from ledger.errors import UsageError
from ledger.report.lineage.bom import require_cyclonedx
from ledger.report.lineage.documents import write_documents
from ledger.report.lineage.graph import Lineage
from ledger.report.lineage.tracing import trace_lineage
from ledger.storage.history import Revision
from ledger.transaction.lock import lock_directory
from ledger.utils.paths import StrPath, require_outside


class LedgerLineage(LedgerReader):
    def trace_lineage(
        self,
        rev: Revision = None,
        *,
        head: StrPath | None = None,
        condense: bool = True,
        cyclonedx: StrPath | None = None,
        in_toto: StrPath | None = None,
    ) -> "Lineage":
        """Verify, and trace a revision to its base, fine-tunes, merge parents, adapters and edits.

        Args:
            rev: The revision. What a rollback undid before it isn't an ancestor.
            head: A file from `ledger head`, which the history must contain.
            condense: Join training runs, and other records of a long history, into single steps.
            cyclonedx: Write the lineage to this file as a CycloneDX ML-BOM.
            in_toto: Write it to this file as an in-toto statement, signed with the user's key.

        Returns:
            The graph.

        Raises:
            IntegrityError: The directory doesn't verify, or a file is to be written and the bytes of `rev` are
                unavailable. Nothing is written.
            UsageError: A file is inside the tracked directory, or `weightledger[cyclonedx]` isn't installed.
        """
        paths = [None if path is None else require_outside(self.folder, path) for path in (cyclonedx, in_toto)]
        if any(paths):
            if paths[0] == paths[1]:
                raise UsageError(f"cyclonedx and in_toto both name {cyclonedx}: give each its own file")
            require_cyclonedx()
        with lock_directory(self.folder, writing=False):  # So that the graph is of the history that was verified.
            self.verify(head=head).require()
            with self._sessions.open_read() as session:
                lineage = trace_lineage(session, rev, condense=condense)
                if any(paths):
                    write_documents(session, lineage, *paths)
        return lineage
