"""The history as seen from its head. Each record that comes out of here is signed and linked to the head.

Its key is trusted, unless it is marked `revoked`.
"""

__lazy_modules__ = ["ledger.storage.record_archive"]

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from ledger.core.chain import RecordRow, check_link, get_rollback_target, get_signature, read_record
from ledger.core.endorsements import TrustAssessment, assess_signatures
from ledger.core.pruning import find_pruned_revisions
from ledger.core.records import TAG, Record
from ledger.core.revision_syntax import HEAD, split_relative_revision
from ledger.core.segments import Difference, Location, Segment, split_moves
from ledger.core.signed import SignedDocument, format_untrusted_key
from ledger.core.state import State
from ledger.errors import IntegrityError, UsageError
from ledger.signing.heads import Head
from ledger.storage.database import Database
from ledger.storage.record_archive import RecordArchive

Revision = int | str | Record | None
"""A record, its number, 6 or more digits of its digest, a tag, `HEAD` or `REV~N`. None is the head."""

_DIGEST_PREFIX = re.compile("[0-9a-fA-F]{6,64}")
ACCEPT_HINT = "If the directory was replaced or restored from a backup on purpose, run `ledger head --accept`"


def check_tag_name(name: str) -> None:
    if name == HEAD:
        raise UsageError(f"{name!r} can't be a tag, as it names the newest record")
    if not re.fullmatch(r"\w[\w./+-]{0,99}", name) or name.isdecimal() or _DIGEST_PREFIX.fullmatch(name):
        raise UsageError(
            f"{name!r} can't be a tag: use up to 100 letters, digits and ./+-_ that don't read as a number or a digest"
        )


def _reload_document(database: Database, number: int, digest: str, signature: str) -> SignedDocument:
    """A record that was checked earlier. After a pull has replaced its row, the store still has it."""
    signed = database.read_document(number)
    if signed is None or signed.digest != digest:
        signed = RecordArchive(database.path.parents[1]).read_document(number, digest)
    if signed is None or (signed.digest, signed.signature) != (digest, signature):
        raise IntegrityError(f"record {number} with digest {digest[:12]} is no longer in {database.path}")
    return signed


class History:
    def __init__(
        self, database: Database, trusted: Container[str], remembered: Head | None, revoked: Container[str] = ()
    ) -> None:
        """Check the chain from its head back to the `remembered` one, or without that to its start.

        A key that is neither `trusted`, `revoked` nor covered by an endorsement is refused.
        """
        self._database, self._trusted = database, trusted
        self.assessment = TrustAssessment()
        self.allows_unvouched = False
        """Whether `get_state` also returns revisions that depend on a revoked key, for inspection."""
        self._rows = database.iter_rows(backwards=True)
        row = next(self._rows, None)
        if row is None:
            raise IntegrityError("the ledger has no records: they were removed, or `ledger init` didn't finish")
        self.head = self._read_row(row)
        self._records = [self.head]
        database.check_schema()
        self._earlier_signers = remembered.signers if remembered else ()
        if remembered is None:
            self.first = self._get_by_number(0).digest
            check_link(None, self._get_by_number(0))
        else:
            self.first = remembered.first
            digest_at_number = (
                self._get_by_number(remembered.number).digest if remembered.number <= self.head.number else None
            )
        if any(key not in trusted for key in self.signers):
            self.assessment = assess_signatures([*map(get_signature, self.iter_records())][::-1], trusted)
            for key, numbers in self.assessment.uncovered.items():
                if key not in revoked:
                    raise IntegrityError(f"record {numbers[0]} is signed by {format_untrusted_key(key)}")
        if remembered is not None and digest_at_number != remembered.digest:
            mismatch = remembered.describe_mismatch(database.get_digest(0), digest_at_number, self.head.number)
            raise IntegrityError(f"{mismatch}. {ACCEPT_HINT}")

    def _read_row(self, row: RecordRow) -> Record:
        reload = partial(_reload_document, self._database, row.number, row.digest, row.signed.signature)
        record = read_record(row, self._trusted, reload)
        return record if record.key in self._trusted else replace(record, revoked=True)

    def require_endorsed(self) -> None:
        """Refuse a history with records of a revoked key that no endorsement covers."""
        if self.assessment.uncovered:
            number, key = min((numbers[0], key) for key, numbers in self.assessment.uncovered.items())
            raise IntegrityError(
                f"record {number} is signed by key {key[:16]}, which is revoked: `ledger log` marks its records, and "
                "`ledger endorse DIR --rev REV` continues from a revision that you vouch for"
            )

    @property
    def signers(self) -> list[str]:
        return sorted({*self._earlier_signers, *(record.key for record in self._records)})

    @property
    def head_reference(self) -> Head:
        return Head(self.first, self.head.number, self.head.digest, self.signers)

    def _get_by_number(self, number: int) -> Record:
        while (later := self._records[-1]).number > number:
            row = next(self._rows, None)
            previous = row and self._read_row(row)
            check_link(previous, later)
            assert previous is not None
            self._records.append(previous)
        return self._records[self.head.number - number]

    def iter_records(self) -> Iterator[Record]:
        """Every record, newest first."""
        return map(self._get_by_number, range(self.head.number, -1, -1))

    def get_record(self, revision: Revision = None) -> Record:
        if revision is None:
            return self.head
        text = revision.digest if isinstance(revision, Record) else str(revision)
        if relative := split_relative_revision(text):
            start, offset = self.get_record(relative[0]).number, relative[1]
            if offset > start:
                raise UsageError(f"there is no revision {text}: it counts back {offset} from record {start}")
            return self._get_by_number(start - offset)
        if len(text) < 20 and text.isdecimal() and int(text) <= self.head.number:
            return self._get_by_number(int(text))
        if _DIGEST_PREFIX.fullmatch(text):
            matches = (record for record in self.iter_records() if record.digest.startswith(text.lower()))
            match = next(matches, None)
            if match and len(text) < 64 and next(matches, None):
                raise UsageError(f"several records have a digest that starts with {text}: give more digits")
        else:
            match = next((self._get_by_number(number) for name, number in self._iter_tags() if name == text), None)
        if match is None and text == HEAD:  # Format 1 allowed a tag of that name, which takes precedence.
            return self.head
        if match is None:
            raise UsageError(f"there is no revision {text}: the records are numbered 0 to {self.head.number}")
        return match

    def _iter_tags(self) -> Iterator[tuple[str, int]]:
        tags = (r for r in self.iter_records() if r.kind == TAG and r.number not in self.assessment.unvouched_records)
        return ((record.details["name"], record.details["revision"]) for record in tags)

    def get_tags(self) -> dict[str, int]:
        return dict(reversed(list(self._iter_tags())))

    def get_pruned_revisions(self) -> dict[int, int]:
        """Each pruned revision, with the number of the record that prunes it. An unvouched record prunes nothing."""
        unvouched = self.assessment.unvouched_records
        return find_pruned_revisions(record for record in self.iter_records() if record.number not in unvouched)

    def iter_lineage(self, revision: Revision = None) -> Iterator[Record]:
        """The changes in force at a revision, newest first, down to record 0."""
        number = self.get_record(revision).number
        while number >= 0:
            record = self._get_by_number(number)
            if record.is_revert:
                number = get_rollback_target(record)
                continue
            if record.has_changes:
                yield record
            number -= 1

    def find_revision_before_change(self, record: Record) -> int:
        """The revision before the newest record, up to `record`, that changed a file."""
        return next((n - 1 for n in range(record.number, 0, -1) if self._get_by_number(n).has_changes), 0)

    @cached_property
    def head_state(self) -> State:
        return self._database.read_state(self.head.state)

    def get_state(self, revision: Revision = None) -> State:
        target, state = self.get_record(revision), self.head_state
        if target.number in self.assessment.unvouched_revisions and not self.allows_unvouched:
            raise IntegrityError(
                f"revision {target.number} depends on a record of a revoked key: `ledger log` marks those records, "
                f"and `ledger endorse DIR --rev {target.number}` vouches for it"
            )
        if state.digest == target.state:
            return state
        # The first later change at each location says what the target held there.
        later = [r for r in map(self._get_by_number, range(target.number + 1, self.head.number + 1)) if r.has_changes]
        earlier: dict[Location, Segment | None] = {}
        for records in (later[:1], later[1:]):  # In a training run, each record changes every location that any does.
            for part in (part for record in records for part in split_moves(record.changes)):
                earlier.setdefault(part.location, part.before)
            with suppress(IntegrityError):
                undone = state.apply(Difference(*key, state.get_segment(*key), old) for key, old in earlier.items())
                if undone.digest == target.state:
                    return undone
        raise IntegrityError(f"the records don't lead back to the state of revision {target.number}")
