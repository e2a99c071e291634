"""The SQLite file. Nothing read here is trusted until it has been checked against a signature."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

from ledger.core.chain import RecordRow
from ledger.core.paths import is_trackable
from ledger.core.records import Record
from ledger.core.segments import split_moves
from ledger.core.signed import FORMAT, SignedDocument
from ledger.core.state import File, State
from ledger.errors import IntegrityError
from ledger.storage.layout import DATABASE, INTERRUPTED_MESSAGE
from ledger.utils.durable import copy_file, replace_atomically, sync_paths

COLUMNS = {
    "records": ("number", "digest", "body", "signature"),
    "files": ("path", "entry"),
    "alembic_version": ("version_num",),
}

# `alembic_version` has its name from the tool that created the tables of format 1. `files` holds the newest state, so
# that a commit needn't replay the history.
_CREATE_TABLES = f"""
CREATE TABLE alembic_version (
    version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
CREATE TABLE records (
    number INTEGER NOT NULL, digest TEXT NOT NULL, body TEXT NOT NULL, signature TEXT NOT NULL, PRIMARY KEY (number)
);
CREATE TABLE files (
    path TEXT NOT NULL, entry TEXT NOT NULL, PRIMARY KEY (path)
);
INSERT INTO alembic_version VALUES ('format_{FORMAT}');
"""

_PAGE_BYTES = 1 << 20
_STORAGE_FAULTS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM")


def _select_bytes(*columns: str) -> str:
    """Each text's exact bytes, valid UTF-8 or not. A value of any other type reads as empty, which no check accepts."""
    return ", ".join(f"CAST(CASE typeof({column}) WHEN 'text' THEN {column} ELSE '' END AS BLOB)" for column in columns)


def _decode_text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


_SELECT_RECORDS = f"SELECT number, {_select_bytes('digest', 'body', 'signature')} FROM records"
_SELECT_DIGEST = f"SELECT {_select_bytes('digest')} FROM records WHERE number = ?"
_SELECT_SCHEMA = "SELECT m.type, m.name, c.name FROM sqlite_master m LEFT JOIN pragma_table_xinfo(m.name) c"
_INSERT_RECORD = "INSERT INTO records VALUES (?, ?, ?, ?)"
_INSERT_FILE = "INSERT INTO files VALUES (?, ?)"
_SELECT_NEWEST_VERSION = (
    "SELECT 'format_' || CASE WHEN json_valid(body) THEN json_extract(body, '$.format') END "
    "FROM records ORDER BY number DESC LIMIT 1"
)
_SET_VERSION = f"UPDATE alembic_version SET version_num = coalesce(({_SELECT_NEWEST_VERSION}), 'format_{FORMAT}')"


def _to_row(record: Record) -> tuple[int, str, str, str]:
    signed = record.signed
    return record.number, record.digest, signed.body.decode(), signed.signature


class Database:
    def __init__(self, path: Path, mode: str) -> None:
        self.path, self._mode = path, mode

    @classmethod
    def for_directory(cls, directory: Path, mode: str = "ro") -> "Database":
        return cls(directory / DATABASE, mode)

    def _connect(self) -> sqlite3.Connection:
        # If someone switched the file to WAL, even a reader would create files beside it.
        is_idle = self._mode == "ro" and not any(self.path.parent.glob(f"{self.path.name}-*"))
        options = "immutable=1" if is_idle and self._is_wal else f"mode={self._mode}"
        connection = sqlite3.connect(f"{self.path.as_uri()}?{options}", uri=True, timeout=60)
        try:
            # The default rollback journal stays: WAL fails on network file systems and in read-only directories.
            # A new file is synced once, when it is complete.
            connection.execute(f"PRAGMA synchronous = {'OFF' if self._mode == 'rwc' else 'EXTRA'}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    @cached_property
    def _is_wal(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(19)[18:] == b"\x02"

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        if self._mode != "rwc" and not self.path.is_file():
            raise IntegrityError(
                f"the ledger's database {self.path} is missing: `ledger recover` rebuilds it from the store"
            )
        try:
            with closing(self._connect()) as connection, connection:
                yield connection
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name == "SQLITE_READONLY_ROLLBACK":
                raise IntegrityError(INTERRUPTED_MESSAGE) from None
            if name.startswith(_STORAGE_FAULTS):
                raise OSError(f"{self.path}: {error}") from None
            raise IntegrityError(f"the ledger's database is damaged: {error}") from None
        except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema.
            raise IntegrityError(f"the ledger's database is damaged: {error}") from None

    def create(self, records: Sequence[Record] = (), state: State | None = None) -> None:
        """Write a new database that holds `records`, which lead to `state`."""

        # SQLite would replay a deleted database's rollback journal into the new one.
        self.path.with_name(f"{self.path.name}-journal").unlink(missing_ok=True)
        with replace_atomically(self.path) as partial:
            database = Database(partial, "rwc")
            with database._open_transaction() as connection:
                connection.executescript(_CREATE_TABLES)
                connection.executemany(_INSERT_RECORD, map(_to_row, records))
                connection.execute(_SET_VERSION)
            database.replace_files(state or State())
            sync_paths(partial)

    def break_links(self) -> None:
        """Copy a linked file, or a record would reach the linked copy of the directory too."""
        if self.path.is_file() and (self.path.is_symlink() or self.path.stat().st_nlink > 1):
            with replace_atomically(self.path) as partial:
                copy_file(self.path, partial)

    def check_schema(self) -> None:
        expected = {("table", table, column) for table, columns in COLUMNS.items() for column in columns}
        keys = {("index", f"sqlite_autoindex_{table}_1", None) for table in ("files", "alembic_version")}
        with self._open_transaction() as connection:
            if unexpected := set(connection.execute(_SELECT_SCHEMA)) - keys ^ expected:
                raise IntegrityError(
                    f"the database's schema was altered: {', '.join(sorted({r[1] for r in unexpected}))}"
                )
            versions = [
                _decode_text(row[0])
                for row in connection.execute(f"SELECT {_select_bytes('version_num')} FROM alembic_version")
            ]
            (signed,) = connection.execute(_SELECT_NEWEST_VERSION).fetchone() or [None]
        # A newest record that is absent or names no format is reported by the check of the chain.
        known = [f"format_{version}" for version in range(1, FORMAT + 1)]
        if len(versions) != 1 or versions[0] not in ([signed] if signed in known else known):
            raise IntegrityError(
                f"the database claims the format version {', '.join(versions) or 'of nothing'}, "
                f"which no signature backs: its newest record is {signed}"
            )

    def iter_rows(self, *, backwards: bool = False) -> Iterator[RecordRow]:
        """The rows come in growing pages, so a short walk is cheap and a long one is small."""
        order, comparison = ("DESC", "<") if backwards else ("ASC", ">")
        condition, size, position = "", 2, None
        while True:
            query = f"{_SELECT_RECORDS} {condition} ORDER BY number {order} LIMIT :size"
            rows, byte_count = [], 0
            with (
                self._open_transaction() as connection,
                closing(connection.execute(query, {"size": size, "position": position})) as cursor,
            ):
                while byte_count < _PAGE_BYTES and (row := cursor.fetchone()):
                    rows.append(row)
                    byte_count += len(row[2])
            for position, digest, body, signature in rows:
                if type(position) is not int:
                    raise IntegrityError(f"the database's schema was altered: {position!r} isn't a record's number")
                yield RecordRow(position, _decode_text(digest), SignedDocument(body, _decode_text(signature)))
            if len(rows) < size and byte_count < _PAGE_BYTES:
                return
            condition, size = f"WHERE number {comparison} :position", min(4 * size, 256)

    def iter_records(self, *, backwards: bool = False) -> Iterator[Record]:
        """The records, each with a valid signature. The caller checks the chain and the keys."""
        documents = (row.signed for row in self.iter_rows(backwards=backwards))
        return (Record.from_json(signed.verify_signature("record", "a record"), signed) for signed in documents)

    def read_document(self, number: int) -> SignedDocument | None:
        """The unverified body and signature in the row of `number`."""
        with self._open_transaction() as connection:
            row = connection.execute(f"{_SELECT_RECORDS} WHERE number = ?", [number]).fetchone()
        return None if row is None else SignedDocument(row[2], _decode_text(row[3]))

    def get_digest(self, number: int) -> str | None:
        with self._open_transaction() as connection:
            rows = connection.execute(_SELECT_DIGEST, [number]).fetchone()
        return None if rows is None else _decode_text(rows[0])

    def read_state(self, digest: str) -> State:
        """The newest state, which must have this signed digest."""
        with self._open_transaction() as connection:
            rows = connection.execute(f"SELECT {_select_bytes('path', 'entry')} FROM files").fetchall()
        state = State(File(_decode_text(path), entry) for path, entry in rows if is_trackable(_decode_text(path)))
        if state.digest != digest or len(state.files) != len(rows):
            raise IntegrityError("the database's table of files was altered: `ledger restore` makes it again")
        return state

    def append_record(self, record: Record, state: State) -> None:
        """The moment at which a change is committed."""
        with self._open_transaction() as connection:
            connection.execute(_INSERT_RECORD, _to_row(record))
            if connection.execute(_SELECT_DIGEST, [record.number]).fetchone() != (record.digest.encode(),):
                raise IntegrityError("the database's schema was altered: it drops the records that are written to it")
            connection.execute(_SET_VERSION)
            if record.tensor_count > 1000:  # Quicker than parsing its changes.
                self._replace_files(connection, state)
            else:
                self._set_files(connection, record, state)

    def replace_records(self, first_number: int, records: Iterable[Record], state: State) -> None:
        """Replace the rows from `first_number` on with `records`, which lead to `state`, in one transaction."""
        rows = [*map(_to_row, records)]  # A large record may read its body from this database.
        with self._open_transaction() as connection:
            connection.execute("DELETE FROM records WHERE number >= ?", [first_number])
            connection.executemany(_INSERT_RECORD, rows)
            connection.execute(_SET_VERSION)
            self._replace_files(connection, state)

    def replace_files(self, state: State) -> None:
        with self._open_transaction() as connection:
            self._replace_files(connection, state)

    @staticmethod
    def _replace_files(connection: sqlite3.Connection, state: State) -> None:
        connection.execute("DELETE FROM files")
        connection.executemany(_INSERT_FILE, [(path, file.entry.decode()) for path, file in state.files.items()])

    @staticmethod
    def _set_files(connection: sqlite3.Connection, record: Record, state: State) -> None:
        for path in {part.file for part in split_moves(record.changes)}:
            connection.execute("DELETE FROM files WHERE path = ?", [path])
            if path in state.files:
                connection.execute(_INSERT_FILE, [path, state.files[path].entry.decode()])
