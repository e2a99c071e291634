"""One entry of the history."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from ledger.core.changes import Changed, format_changes
from ledger.core.segments import Json
from ledger.core.signed import SignedDocument
from ledger.errors import IntegrityError
from ledger.utils.notebook import Displayable
from ledger.utils.text import format_count, format_table

RESERVED_KINDS = ("init", "rollback", "tag", "restore", "endorse", "prune")
INIT, ROLLBACK, TAG, RESTORE, ENDORSE, PRUNE = RESERVED_KINDS

MAX_RESIDENT_SIZE = 1 << 16
"""A record with a larger body, if it can be read again, keeps only its summary in memory."""


@dataclass(frozen=True, eq=False)
class _ResidentBody:
    signed: SignedDocument
    tensors: tuple[Changed, ...]


@dataclass(frozen=True, eq=False)
class _StoredBody:
    load: Callable[[], SignedDocument]

    @property
    def signed(self) -> SignedDocument:
        return self.load()

    @property
    def tensors(self) -> tuple[Changed, ...]:
        return _load_tensors(self)


@lru_cache(maxsize=1)
def _load_tensors(body: _StoredBody) -> tuple[Changed, ...]:
    return _parse_changes(json.loads(body.signed.body), "tensors")


def _parse_changes(fields: Json, name: str) -> tuple[Changed, ...]:
    try:
        return tuple(map(Changed.from_json, fields[name]))
    except (LookupError, TypeError) as error:
        raise _create_malformed_error(fields, error) from None


def _create_malformed_error(fields: Json, error: Exception) -> IntegrityError:
    return IntegrityError(f"record {fields.get('number')} is malformed: {error!r}")


@dataclass(frozen=True)
class Record(Displayable):
    """One signed entry of the history. docs/format.md defines its fields."""

    number: int
    digest: str
    previous: str | None = field(repr=False)
    kind: str
    message: str
    time: str
    author: str
    key: str = field(repr=False)
    state_before: str = field(repr=False)
    state: str = field(repr=False)
    """The digest of the directory's state after this record."""
    tensor_count: int = field(repr=False)
    files: tuple[Changed, ...] = field(repr=False)
    details: Json = field(repr=False)
    attachments: dict[str, str] = field(repr=False)
    format: int = field(repr=False)
    _body: _ResidentBody | _StoredBody = field(repr=False, compare=False)
    rebased_from: Json | None = field(default=None, repr=False)
    """The `digest`, `number` and `key` of the record that a pull signed again as this one."""
    revoked: bool = field(default=False, repr=False, compare=False)
    """Whether its key is revoked here, or is one that an endorsement withdrew. It isn't part of the signed body."""

    @classmethod
    def from_json(
        cls, fields: Json, signed: SignedDocument, reload: Callable[[], SignedDocument] | None = None
    ) -> "Record":
        """With `reload`, which returns `signed` again, a large record's `tensors` are read when they are asked for."""
        try:
            scalars: Json = {name: fields[name] for name in _SCALAR_FIELDS} | {
                "rebased_from": fields.get("rebased_from")
            }
            if not all(isinstance(scalars[name], dict) for name in ("details", "attachments")):
                raise TypeError("details and attachments must be objects")
            if not isinstance(scalars["rebased_from"], dict | None):
                raise TypeError("rebased_from must be an object")
            tensor_count = len(fields["tensors"])
        except (LookupError, TypeError) as error:
            raise _create_malformed_error(fields, error) from None
        return cls(
            **scalars,
            digest=signed.digest,
            tensor_count=tensor_count,
            files=_parse_changes(fields, "files"),
            format=fields["format"],
            _body=_StoredBody(reload)
            if reload and len(signed.body) > MAX_RESIDENT_SIZE
            else _ResidentBody(signed, _parse_changes(fields, "tensors")),
        )

    @property
    def tensors(self) -> tuple[Changed, ...]:
        """The changes to tensors. A large record reads them from its ledger, which must still exist."""
        return self._body.tensors

    @property
    def signed(self) -> SignedDocument:
        return self._body.signed

    def to_json(self) -> Json:
        changes = {"tensors": [c.to_json() for c in self.tensors], "files": [c.to_json() for c in self.files]}
        return (
            {"digest": self.digest, "revoked": self.revoked}
            | {name: getattr(self, name) for name in _SCALAR_FIELDS}
            | ({"rebased_from": self.rebased_from} if self.rebased_from else {})
            | changes
        )

    def __str__(self) -> str:
        return "\n".join(format_record(self))

    @property
    def is_endorsement(self) -> bool:
        """Format 1 didn't reserve the kind, so there it is an ordinary change."""
        return self.kind == ENDORSE and self.format > 1

    @property
    def is_prune(self) -> bool:
        """Format 1 didn't reserve this kind either."""
        return self.kind == PRUNE and self.format > 1

    @property
    def has_changes(self) -> bool:
        return bool(self.tensor_count or self.files)

    @property
    def is_revert(self) -> bool:
        """Whether it returns to the state of revision `details["to"]`."""
        return self.kind == ROLLBACK or self.is_endorsement

    @property
    def changes(self) -> tuple[Changed, ...]:
        return self.files + self.tensors


_SCALAR_FIELDS = (
    *("number", "previous", "kind", "message", "time", "author", "key"),
    *("state_before", "state", "details", "attachments"),
)


def format_extent(record: Record) -> str:
    files = sum(not getattr(change.after or change.before, "is_header", False) for change in record.files)
    parts = [
        format_count(number, noun) for number, noun in ((record.tensor_count, "tensor"), (files, "file")) if number
    ]
    return ", ".join(parts) or ("header" if record.files else "-")


def format_commit_result(record: Record | None, fallback: str = "") -> Iterator[str]:
    """Yield a line that summarizes `record`, or `fallback` if it is None."""
    if record is None:
        yield fallback
    else:
        scope = f" ({format_extent(record)})" if record.has_changes else ""
        yield f"Record {record.number} {record.digest[:12]}: {record.message}{scope}"


def _format_detail(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 2000 else f"{text[:200]}... ({len(text):,} characters: see --json)"


def format_record(record: Record, message: str = "") -> list[str]:
    fields = [
        ("record", f"{record.number} {record.digest}"),
        ("kind", record.kind),
        ("message", message or record.message),
        ("time", record.time),
        ("author", f"{record.author}, key {record.key[:16]}" + " [REVOKED KEY]" * record.revoked),
        *([("rebased from", json.dumps(record.rebased_from))] if record.rebased_from else []),
        ("state", f"{record.state_before[:12]} -> {record.state[:12]}"),
        *((name, _format_detail(value)) for name, value in record.details.items()),
        *([("attached", ", ".join(record.attachments))] if record.attachments else []),
    ]
    return [*format_table(fields), *([""] if record.changes else []), *format_changes(record.changes)]
