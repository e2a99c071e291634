"""The methods of `Ledger` that share its history."""

__lazy_modules__ = ["ledger.remotes.pull", "ledger.remotes.push", "ledger.remotes.results"]

from collections.abc import Mapping
from typing import Any

from ledger.api.reader import LedgerReader
from ledger.remotes.pull import PullOptions, pull_history
from ledger.remotes.push import push_history, write_bundle
from ledger.remotes.results import PullResult, PushResult
from ledger.utils.paths import StrPath


class LedgerRemotes(LedgerReader):
    """A `url` is a path or an fsspec URL. A failed transfer raises OSError."""

    def push(
        self,
        url: StrPath,
        *,
        facts: bool = False,
        accept: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "PushResult":
        """Send the records and the earlier weights that a remote lacks. A repeated call resumes an interrupted one.

        Args:
            url: A remote, or an absent or empty location for a new one.
            facts: Send the private attachments too, such as the facts' text.
            accept: Push even if the remote lacks a head that this machine saw there.
            storage_options: Such as `endpoint_url` for S3.

        Returns:
            The counts of what was sent.

        Raises:
            UsageError: `url` can't be opened, or holds other files.
            IntegrityError: The remote was rolled back or is damaged, or the head's bytes are unavailable.
            Refused: The remote has records that this ledger lacks, or a racing push won.
        """
        with self._open_verified() as session:
            return push_history(session, url, facts=facts, accept=accept, storage_options=storage_options)

    def pull(
        self,
        url: StrPath,
        *,
        facts: bool = False,
        all_revisions: bool = False,
        rename_tags: Mapping[str, str] | None = None,
        head: StrPath | None = None,
        accept: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "PullResult":
        """Take a remote's new records. Local records that it lacks are signed again on top of them.

        Args:
            url: A remote or a bundle.
            facts: Fetch the private attachments too, such as the facts' text.
            all_revisions: Also fetch the objects that earlier revisions lack here, as after a clone with `rev`.
            rename_tags: New names for local tags that conflict with the remote's.
            head: A file from `ledger head`, which the remote must contain.
            accept: Pull even if the remote lacks a head that this machine saw there. No local record is removed.
            storage_options: Such as `endpoint_url` for S3.

        Returns:
            The counts of what was fetched, and the new numbers of the local records.

        Raises:
            UsageError: There is no remote at `url`.
            IntegrityError: The remote is rolled back, damaged or untrusted, or there are unrecorded changes.
            OverlapError: Both sides changed the same tensor, file or tag.
        """
        options = PullOptions(facts, all_revisions, accept, head, None, dict(rename_tags or {}), storage_options)
        # The remote may bring the endorsement that this history needs. The result is checked as a whole.
        with self._sessions.open_write(repairing=True) as session:
            return pull_history(session, url, session.keyring.list_trusted(self._sessions.keys), options)

    def bundle(self, output: StrPath, *, facts: bool = False) -> "PushResult":
        """Write what a first push would send as one file, which `ledger.clone` and `pull` read.

        Args:
            output: The file to write, outside the tracked directory.
            facts: Include the private attachments, such as the facts' text.

        Returns:
            The counts of what was written.

        Raises:
            IntegrityError: The head's bytes are unavailable.
        """
        with self._open_verified() as session:
            return write_bundle(session, output, facts=facts)
