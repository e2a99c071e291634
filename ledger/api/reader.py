"""The methods of `Ledger` that add no record."""

__lazy_modules__ = [
    "ledger.core.numerics.arrays",
    "ledger.core.certificates",
    "ledger.operations",
    "ledger.operations.blame",
    "ledger.operations.diff.comparison",
    "ledger.operations.diff.result",
    "ledger.storage.resolver",
    "ledger.storage.seals",
]

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any, overload

from ledger.core.certificates import Source
from ledger.core.numerics.arrays import Array, array_from_bytes, convert_to_torch
from ledger.core.records import Record
from ledger.core.segments import Json, Tensor, compute_sha256
from ledger.core.state import State
from ledger.errors import IntegrityError, Refused, UsageError
from ledger.operations import queries
from ledger.operations.blame import Blame, blame_tensor
from ledger.operations.diff.comparison import diff_revisions
from ledger.operations.diff.result import Diff
from ledger.operations.status import Status, get_status, warn_of_unrecorded_changes
from ledger.operations.verification import Report, verify
from ledger.storage.history import Revision
from ledger.storage.layout import CACHE, INTERRUPTED_MESSAGE, locate_store
from ledger.storage.resolver import create_unknown_tensor_error
from ledger.storage.seals import Sealed, load_or_compute
from ledger.transaction.journal import is_interrupted
from ledger.transaction.session import Session, SessionFactory
from ledger.utils.paths import StrPath


class LedgerReader:
    """The queries of a `Ledger`."""

    def __init__(self, folder: Path, keys: Iterable[StrPath] = ()) -> None:
        self.folder = folder
        self._sessions = SessionFactory(folder, keys)

    def __repr__(self) -> str:
        return f"Ledger({str(self.folder)!r})"

    @property
    def head(self) -> Record:
        """The newest record."""
        return self.record()

    def record(self, rev: Revision = None) -> Record:
        """Return the record of revision `rev`."""
        with self._sessions.open_read() as session:
            return session.history.get_record(rev)

    def log(self, limit: int | None = None) -> list[Record]:
        """List the records.

        Args:
            limit: Return only this many of the newest.

        Returns:
            The records, oldest first.

        Raises:
            UsageError: `limit` isn't a non-negative integer or None.
        """
        if limit is not None and (not isinstance(limit, Integral) or limit < 0):
            raise UsageError(f"limit must be a non-negative integer or None, got {limit!r}")
        with self._sessions.open_read() as session:
            return queries.read_log(session, None if limit is None else min(limit, sys.maxsize))

    def status(self) -> Status:
        """Return the unrecorded changes in the working files. Only files whose metadata changed are hashed."""
        with self._sessions.open_read() as session:
            return get_status(session)

    def lineage(self, rev: Revision = None) -> Iterator[Record]:
        """Iterate over the changes in force at `rev`, newest first, without rollbacks and what they undid."""
        with self._sessions.open_read() as session:
            return session.history.iter_lineage(session.history.get_record(rev).number)

    def tags(self) -> dict[str, int]:
        """Return the revision number of each tag."""
        with self._sessions.open_read() as session:
            return session.history.get_tags()

    def attachment(self, record: Record, name: str) -> bytes:
        """Read a private attachment.

        Args:
            record: The record that it is attached to.
            name: The name given to `Change.attach`.

        Returns:
            Its bytes, checked against the signed digest.

        Raises:
            UsageError: `record` has no such attachment.
            IntegrityError: The store is absent or damaged.
        """
        return queries.read_attachment(self.folder, record, name)

    def diff(self, base: Revision = None, rev: Revision = None) -> Diff:
        """Compare two revisions.

        Args:
            base: The old revision. By default, the one before the last change up to `rev`.
            rev: The new revision.

        Returns:
            Each differing tensor or file, with its measured drift.
        """
        with self._sessions.open_read(inspecting=True) as session:
            changes = diff_revisions(session, base, rev)
            if rev is None:
                warn_of_unrecorded_changes(session, "this diff")
            return changes

    def blame(self, name: str, rev: Revision = None, file: str | None = None) -> list[Blame]:
        """Trace a tensor's bytes through changes, copies and renames.

        Args:
            name: The tensor's stored name.
            rev: The revision to start from.
            file: Its file, if several hold that name.

        Returns:
            The records that gave the tensor its bytes, newest first.

        Raises:
            UsageError: No revision has that tensor.
        """
        with self._sessions.open_read(inspecting=True) as session:
            return blame_tensor(session, name, rev, file)

    def state(self, rev: Revision = None) -> State:
        """Return the files, tensors and digests of revision `rev`."""
        with self._sessions.open_read() as session:
            return session.history.get_state(rev)

    def tensors(self, rev: Revision = None) -> dict[str, Tensor]:
        """Return the tensors that a stock loader reads at `rev`, by their stored names."""
        with self._sessions.open_read() as session:
            return session.resolver.get_loaded_tensors(session.history.get_state(rev))

    @overload
    def read(self, name: str, rev: Revision = None, file: str | None = None) -> Array: ...
    @overload
    def read(self, name: str, rev: Revision = None, file: str | None = None, *, framework: ModuleType) -> Any: ...
    def read(
        self, name: str, rev: Revision = None, file: str | None = None, *, framework: ModuleType | None = None
    ) -> Any:
        """Read a tensor's stored values, checked against its digest.

        Args:
            name: The tensor's stored name.
            rev: The revision.
            file: Its file, if several hold that name.
            framework: The `torch` module, to get a torch tensor.

        Returns:
            A NumPy array or torch tensor of the stored dtype and shape. A packed dtype comes as its bytes.

        Raises:
            UsageError: The tensor is unknown.
            IntegrityError: There is no intact copy of its bytes.
        """

        with self._sessions.open_read() as session, session.explain_pruned(rev):
            tensor = _require_tensor(session, name, rev, file)
            array = array_from_bytes(session.resolver.read(tensor), tensor.dtype, tensor.shape)
        return array if framework is None else convert_to_torch(array, framework)

    def read_file(self, path: str, rev: Revision = None) -> bytes:
        """Read a tracked file.

        Args:
            path: Its path, relative to the directory.
            rev: The revision.

        Returns:
            Its bytes, checked against their digests.

        Raises:
            UsageError: `path` isn't tracked at `rev`.
        """
        with self._sessions.open_read() as session, session.explain_pruned(rev):
            return session.resolver.read_file(session.history.get_state(rev), path)

    def source(self, name: str, rev: Revision = None, file: str | None = None) -> Source:
        """Select a tensor of this ledger for `Change.copy` or a `Part`.

        Args:
            name: The tensor's stored name.
            rev: The revision.
            file: Its file, if several hold that name.

        Returns:
            The tensor with its verified bytes.

        Raises:
            UsageError: The tensor is unknown.
        """
        with self._sessions.open_read() as session, session.explain_pruned(rev):
            tensor = _require_tensor(session, name, rev, file)
            return Source(tensor, session.resolver.require_verified(tensor), session.history.get_record(rev).number)

    def verify(self, *, head: StrPath | None = None, deep: bool = False, donors: Iterable[StrPath] = ()) -> Report:
        """Return the report of `ledger.verify` with these options and this ledger's trusted keys."""
        return verify(self.folder, keys=self._sessions.keys, head=head, deep=deep, donors=donors)

    def cached(self, key: str, fingerprint: str, compute: Callable[[], tuple[Mapping[str, Any], Json]]) -> Sealed:
        """Return arrays derived from weights. They are computed once, and kept in the store until `gc`.

        Args:
            key: Identifies the computation and its parameters.
            fingerprint: Identifies the weights, as from `State.fingerprint`.
            compute: Returns the arrays by name, and JSON metadata.

        Returns:
            The sealed value.
        """

        if not locate_store(self.folder).is_dir():  # A published copy: the cache needs a guarded store.
            with suppress(OSError, Refused, UsageError), self._sessions.open_write():
                pass
        path = locate_store(self.folder) / CACHE / compute_sha256(f"{fingerprint} {key}".encode())
        return load_or_compute(path, fingerprint, compute)

    @contextmanager
    def _open_verified(self) -> Iterator[Session]:
        """Open a session in which no change is interrupted and every record has been checked."""
        with self._sessions.open_read() as session:
            if is_interrupted(self.folder):
                raise IntegrityError(INTERRUPTED_MESSAGE)
            session.history.require_endorsed()
            session.history.get_record(0)
            yield session


def _require_tensor(session: Session, name: str, rev: Revision, file: str | None) -> Tensor:
    state = session.history.get_state(rev)
    if (tensor := session.resolver.find_tensor(state, name, file)) is None:
        raise create_unknown_tensor_error(name, state)
    return tensor
