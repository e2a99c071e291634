"""`prune`: a signed record that drops revisions, and then the removal of the bytes that only they need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ledger.core.records import PRUNE, Record
from ledger.core.segments import Json
from ledger.errors import Refused, UsageError
from ledger.operations.garbage_collection import measure_store, sweep_store
from ledger.storage.history import History, Revision
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from ledger.transaction.session import Session
from ledger.utils.notebook import Displayable
from ledger.utils.text import format_count, format_ranges, format_size


@dataclass(frozen=True)
class PruneResult(Displayable):
    revisions: list[int]
    """The revisions that this call pruned, or in a dry run would prune."""
    record: Record | None
    freed: int
    """The bytes by which the store shrank. It is negative if deltas against a pruned revision grew by more."""
    store: int

    def to_json(self) -> Json:
        return vars(self) | {"changed": self.record is not None, "record": self.record and self.record.to_json()}

    def format_lines(self) -> Iterator[str]:
        if self.record:
            yield f"Record {self.record.number} {self.record.digest[:12]}: pruned {_format_revisions(self.revisions)}."
        else:
            yield f"Would prune {_format_revisions(self.revisions)}." if self.revisions else "No revision to prune."
        change = f", {format_size(abs(self.freed))} {'less' if self.freed > 0 else 'more'} than before"
        yield f"The store holds {format_size(self.store)}{change * bool(self.freed)}."

    def __str__(self) -> str:
        return "\n".join(self.format_lines())


def _format_revisions(numbers: list[int]) -> str:
    return f"revision{'s' * (len(numbers) > 1)} {format_ranges(numbers)}"


def prune_revisions(
    session: Session,
    revisions: Revision | Iterable[Revision],
    keep_last: int | None,
    message: str | None,
    force: bool,
    dry_run: bool,
) -> PruneResult:
    history, size = session.history, measure_store(session.directory)
    numbers = _select_revisions(history, revisions, keep_last, force)
    if dry_run:
        return PruneResult(numbers, None, 0, size)
    records, pruned, record = [*history.iter_records()][::-1], set(history.get_pruned_revisions()), None
    if numbers:
        default = f"Prune {format_count(len(numbers), 'revision')}"
        record = commit_plan(session, CommitPlan(PRUNE, message or default, session.state, {"revisions": numbers}))
    sweep_store(session.directory, [*records, record] if record else records, pruned.union(numbers))
    remaining = measure_store(session.directory)
    return PruneResult(numbers, record, size - remaining, remaining)


def _select_revisions(
    history: History, revisions: Revision | Iterable[Revision], keep_last: int | None, force: bool
) -> list[int]:
    """A record that changes no file, such as a tag, is pruned with the change before it, whose bytes it shares."""
    if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
        raise UsageError(f"keep_last must be a positive integer, got {keep_last!r}")
    changes: list[int] = []
    for record in reversed([*history.iter_records()]):
        changes.append(record.number if record.has_changes or not changes else changes[-1])
    protected = {} if force else {changes[n]: f"has the tag {name}" for name, n in history.get_tags().items()}
    if not force and (anchor := _find_edit_anchor(history)) is not None:
        protected.setdefault(anchor, "is the anchor of the installed edits, which the next edit or retraction reads")
    selected = set(sorted(set(changes))[1:-keep_last]) - protected.keys() if keep_last else set()
    pruned = history.get_pruned_revisions()
    listed = revisions if isinstance(revisions, Iterable) and not isinstance(revisions, str) else [revisions]
    for number in (number for revision in listed for number in _expand_range(history, revision)):
        if changes[number] == changes[-1]:
            raise Refused(f"revision {number} has the current files, so it can't be pruned")
        if changes[number] in protected and number not in pruned:
            raise Refused(f"revision {number} {protected[changes[number]]}: pass --force to prune it anyway")
        selected.add(changes[number])
    return [number for number, change in enumerate(changes) if change in selected and number not in pruned]


def _find_edit_anchor(history: History) -> int | None:
    """The newest change in force that isn't an edit, if edits follow it. The editor measures from those weights."""
    lineage = enumerate(history.iter_lineage())
    edit_count, anchor = next(((i, record) for i, record in lineage if "editor" not in record.details), (0, None))
    return anchor.number if anchor and edit_count else None


def _expand_range(history: History, revision: Revision) -> range:
    """`FIRST..LAST` includes both ends. A tag may contain dots too, and takes precedence."""
    ends: list[Revision] = [revision]
    if isinstance(revision, str) and ".." in revision and revision not in history.get_tags():
        ends = [*revision.split("..", 1)]
    first, last = history.get_record(ends[0]).number, history.get_record(ends[-1]).number
    if first > last:
        raise UsageError(f"the range {revision} is empty, as revision {first} comes after revision {last}")
    return range(first, last + 1)
