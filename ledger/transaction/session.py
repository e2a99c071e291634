"""One operation's access to a tracked directory: its lock, and its checked history."""

__lazy_modules__ = [
    "ledger.formats.hub",
    "ledger.storage.database_recovery",
    "ledger.storage.record_archive",
    "ledger.storage.resolver",
]

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY
from ledger.core.state import State
from ledger.errors import MissingBytes, UsageError
from ledger.formats.hub import require_outside_hub_cache
from ledger.signing.heads import read_remembered_head, remember_head
from ledger.signing.keys import Keyring
from ledger.storage.database import Database
from ledger.storage.database_recovery import rebuild_database
from ledger.storage.history import History, Revision
from ledger.storage.record_archive import RecordArchive
from ledger.storage.resolver import ContentResolver
from ledger.storage.store_setup import prepare_store, require_unlinked_store
from ledger.transaction.journal import Journal
from ledger.transaction.lock import lock_directory
from ledger.utils.durable import sync_paths
from ledger.utils.paths import StrPath


@dataclass
class Session:
    directory: Path
    database: Database
    keyring: Keyring
    _history: History | None
    recovered: str | None = None
    """What became of an interrupted change: `finished` or `undone`. Or `rebuilt` for the database."""

    @property
    def history(self) -> History:
        if self._history is None:
            raise UsageError("the ledger has no records yet")
        return self._history

    @property
    def is_new(self) -> bool:
        return self._history is None

    @property
    def state(self) -> State:
        return State() if self._history is None else self._history.head_state

    @contextmanager
    def explain_pruned(self, *revisions: Revision) -> Iterator[None]:
        """If the block lacks bytes and one of `revisions` was pruned, say that instead of reporting damage."""
        try:
            yield
        except MissingBytes:
            pruned = self.history.get_pruned_revisions()
            for number in (n for revision in revisions if (n := self.history.get_record(revision).number) in pruned):
                earlier = next((n for n in range(number, -1, -1) if n not in pruned), None)
                later = next(n for n in itertools.count(number) if n not in pruned)
                nearest = f"remains is {later}" if earlier is None else f"remain are {earlier} and {later}"
                raise MissingBytes(
                    f"revision {number} was pruned by record {pruned[number]}, so only its digests are kept. "
                    f"The nearest that {nearest}"
                ) from None
            raise

    @cached_property
    def resolver(self) -> ContentResolver:
        return ContentResolver(self.directory, self.state)


class SessionFactory:
    """A tracked directory, from which sessions start."""

    def __init__(self, directory: Path, keys: Iterable[StrPath] = ()) -> None:
        self.directory, self.keys = directory, tuple(keys)

    def _create_session(self, database: Database, *, check_head: bool = True) -> Session:
        keyring = Keyring(self.directory)
        head = read_remembered_head(self.directory) if check_head else None
        history = History(database, keyring.list_trusted(self.keys), head, keyring.list_revoked())
        return Session(self.directory, database, keyring, history)

    @contextmanager
    def open_read(self, *, check_head: bool = True, inspecting: bool = False) -> Iterator[Session]:
        """With `inspecting`, revisions that depend on a revoked key can be read."""
        with lock_directory(self.directory, writing=False):
            session = self._create_session(Database.for_directory(self.directory), check_head=check_head)
            session.history.allows_unvouched = inspecting
            yield session

    @contextmanager
    def open_write(self, *, new: bool = False, repairing: bool = False) -> Iterator[Session]:
        """Lock the directory exclusively, with any interrupted change recovered, and the store migrated and guarded.

        A `new` ledger has no history to check. With `repairing`, a missing database is rebuilt from the store, and
        records of revoked keys are no reason to refuse.
        """
        require_outside_hub_cache(self.directory)
        require_unlinked_store(self.directory)
        if not (self.directory / LEDGER_DIRECTORY).is_dir():
            (self.directory / LEDGER_DIRECTORY).mkdir(exist_ok=True)
            sync_paths(self.directory)
        with lock_directory(self.directory, writing=True):
            database, keyring, rebuilt = Database.for_directory(self.directory, "rw"), Keyring(self.directory), False
            if (new or repairing) and not database.path.exists():
                if not RecordArchive(self.directory).is_empty():
                    if new:
                        raise UsageError(f"{self.directory} has a history in its store: `ledger recover` restores it")
                    rebuild_database(self.directory, keyring.list_trusted(self.keys), keyring.list_revoked())
                    rebuilt = True
                elif new:
                    database.create()
            database.break_links()
            empty = new and next(database.iter_rows(), None) is None
            session = Session(self.directory, database, keyring, None) if empty else self._create_session(database)
            if not empty and not repairing:
                session.history.require_endorsed()
            prepare_store(self.directory)
            RecordArchive(self.directory).add_missing_records(() if empty else session.history.iter_records())
            session.recovered = Journal(self.directory).recover_transaction(database.get_digest)
            if session.recovered == "finished" or rebuilt:
                remember_head(self.directory, session.history.head_reference)
            session.recovered = "rebuilt" if rebuilt else session.recovered
            yield session
