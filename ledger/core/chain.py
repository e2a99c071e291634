"""The rules of the chain. No I/O: rows come in as bytes, and findings go out.

1. A row's digest is the SHA-256 of its body, and the key that the body names signed the body.
2. That key is trusted, or a later endorsement covers the record: see `ledger.core.endorsements`.
3. Records are numbered from 0 without gaps, and each sits in the row of its number.
4. Each names the digest of the one before it, and starts from the state that it left.
5. A record's changes turn the state before it into the state after it.
6. A rollback or an endorsement arrives at the state of the earlier revision that it names.
7. A prune names earlier revisions.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ledger.core.endorsements import SignatureInfo, assess_signatures
from ledger.core.pruning import get_prune_targets
from ledger.core.records import INIT, Record
from ledger.core.segments import Json
from ledger.core.signed import SignedDocument, format_untrusted_key, is_known_format, require_known_format
from ledger.core.state import State
from ledger.errors import IntegrityError


class RecordRow(NamedTuple):
    number: int
    digest: str
    signed: SignedDocument


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. `code` is for programs and `message` for people."""

    code: str
    message: str
    record: int | None = None
    file: str | None = None
    tensor: str | None = None


@dataclass
class ChainResult:
    findings: list[Finding] = field(default_factory=list)
    digests: dict[int, str] = field(default_factory=dict)
    signers: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    state: State | None = field(default_factory=State)
    """The state after the last record, or None if the records don't establish one."""
    endorsed_keys: list[str] = field(default_factory=list)
    """The untrusted keys whose records an endorsement covers."""
    pruned: set[int] = field(default_factory=set)
    """The revisions that a record prunes."""


def _verify_row(row: RecordRow) -> Json:
    description = f"record {row.number}"
    fields = row.signed.verify_signature("record", description)
    if row.digest != row.signed.digest:
        raise IntegrityError(f"{description} was altered: its digest doesn't match it")
    return fields


def _parse_record(
    row: RecordRow, fields: Json, trusted: Container[str], reload: Callable[[], SignedDocument] | None = None
) -> Record:
    if not is_known_format(fields) and fields["key"] not in trusted:
        raise IntegrityError(f"record {row.number} claims a format version that no trusted signature backs")
    require_known_format(fields, f"record {row.number}")
    record = Record.from_json(fields, row.signed, reload)
    if record.number != row.number:
        raise IntegrityError(
            f"record {record.number} is in the row of record {row.number}: records were reordered, inserted or removed"
        )
    return record


def read_record(row: RecordRow, trusted: Container[str], reload: Callable[[], SignedDocument] | None = None) -> Record:
    """Rules 1 and 3 for one row. Only a `trusted` key can make it a record of a newer format."""
    return _parse_record(row, _verify_row(row), trusted, reload)


def get_signature(record: Record) -> SignatureInfo:
    if not record.is_endorsement:
        return SignatureInfo(record.number, record.key)
    keys = record.details.get("keys")
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise IntegrityError(f"record {record.number} is an endorsement whose details.keys isn't a list of keys")
    return SignatureInfo(record.number, record.key, get_rollback_target(record), keys)


def check_link(previous: Record | None, record: Record) -> None:
    """Rule 4."""
    expected = (previous.number + 1, previous.digest, previous.state) if previous else (0, None, State().digest)
    if record.number > expected[0]:
        raise IntegrityError(_format_missing(expected[0], record.number))
    if (record.number, record.previous, record.state_before) != expected or (record.kind == INIT) == bool(previous):
        raise IntegrityError(f"record {record.number} doesn't follow the record before it: one is from another history")


def _format_missing(start: int, stop: int) -> str:
    return f"record {start} is missing" if stop == start + 1 else f"records {start} to {stop - 1} are missing"


def check_chain(
    rows: Iterable[RecordRow], trusted: Container[str], visit: Callable[[Record], None] | None = None
) -> ChainResult:
    """Every rule, over all rows in the order of their numbers. `visit` receives each record that was replayed."""
    chain = ChainResult()
    states: list[str] = []
    signatures: list[SignatureInfo] = []
    previous: Record | None = None
    expected = 0

    def add_finding(code: str, message: object, number: int) -> None:
        chain.findings.append(Finding(code, str(message), number))
        chain.state = None

    for row in rows:
        if row.number > expected:
            add_finding("record_missing", _format_missing(expected, row.number), expected)
        # A predecessor that is already reported must not cause a second finding.
        linked = row.number == expected and (previous is not None or expected == 0)
        expected, record, code = row.number + 1, None, "record_altered"
        chain.digests[row.number] = row.signed.digest
        try:
            fields = _verify_row(row)
            chain.signers[fields["key"]].append(row.number)
            signatures.append(SignatureInfo(row.number, fields["key"]))
            code = "record_misplaced" if is_known_format(fields) else code
            record = _parse_record(row, fields, trusted)
            if linked:
                check_link(previous, record)
            code = "record_invalid"
            if chain.state is not None:
                chain.state = _replay_record(chain.state, record, states)
                states.append(record.state)
                signatures[-1] = get_signature(record)
                chain.pruned.update(get_prune_targets(record))
                if visit is not None:
                    visit(record)
        except IntegrityError as error:
            add_finding(code, error, row.number)
        previous = record

    if not chain.digests:
        add_finding("record_missing", "the ledger has no records: they were removed, or `ledger init` didn't finish", 0)
    uncovered = assess_signatures(signatures, trusted).uncovered
    chain.endorsed_keys = [key for key in chain.signers if key not in trusted and key not in uncovered]
    for key, numbers in sorted(uncovered.items(), key=lambda item: item[1]):
        subject = f"record {numbers[0]} is" if len(numbers) == 1 else f"{len(numbers)} records from {numbers[0]} are"
        chain.findings.append(Finding("untrusted_key", f"{subject} signed by {format_untrusted_key(key)}", numbers[0]))
    return chain


def _replay_record(state: State, record: Record, state_digests: list[str]) -> State:
    """Rules 5 and 6."""
    after = state.apply(record.changes)
    if after.digest != record.state:
        raise IntegrityError(f"the changes in record {record.number} don't lead to the state that it names")
    if record.is_revert and state_digests[get_rollback_target(record)] != record.state:
        raise IntegrityError(f"record {record.number} doesn't arrive at the revision that it rolls back to")
    return after


def get_rollback_target(record: Record) -> int:
    target = record.details.get("to")
    if type(target) is not int or not 0 <= target < record.number:
        raise IntegrityError(f"record {record.number} rolls back to a revision that doesn't precede it")
    return target
