"""Which records gave a tensor its bytes, and from which other tensors."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ledger.core.changes import Changed, format_digests, format_provenance
from ledger.core.derivations import Parent, find_derivation, list_parents
from ledger.core.records import Record
from ledger.core.segments import Json
from ledger.storage.history import History, Revision
from ledger.storage.resolver import create_unknown_tensor_error
from ledger.transaction.session import Session
from ledger.utils.notebook import Displayable
from ledger.utils.text import format_table

_LONG_DIGEST = re.compile(r"(@[0-9a-f]{12})[0-9a-f]{28,}")


@dataclass(frozen=True)
class Blame(Displayable):
    """One record that gave a tensor new bytes."""

    record: Record
    change: Changed

    @property
    def parents(self) -> list[Parent]:
        """Each `(tensor, origin)` that the bytes were copied or computed from, such as the inputs of a merge."""
        return list_parents(self.record, self.change)

    def to_json(self) -> Json:
        fields = ("number", "digest", "kind", "message", "time", "author", "key")
        parents = {"parents": [parent.to_json() for parent in self.parents]}
        return {name: getattr(self.record, name) for name in fields} | self.change.to_json() | parents

    def __str__(self) -> str:
        return format_blame([self])[0]


class BlameList(Displayable, list[Blame]):
    def __str__(self) -> str:
        return "\n".join(format_blame(self))


def blame_tensor(session: Session, name: str, revision: Revision, file: str | None) -> BlameList:
    history = session.history
    last = history.get_record(revision).number
    state = history.get_state(last)
    tensor = session.resolver.find_tensor(state, name, file)
    entries = BlameList(_iter_blame(history, last, tensor.file if tensor else file, name))
    if not entries:
        raise create_unknown_tensor_error(name, state)
    return entries


def _iter_blame(history: History, last: int, file: str | None, name: str) -> Iterator[Blame]:
    """Every change at the tensor's location, and at the locations in this ledger that its parents had."""
    followed: dict[tuple[str | None, str | None], int] = {(file, name): last}
    for record in history.iter_records():
        for change in record.tensors:
            # A name that a rename retired is still found, by the record that retired it.
            keys = [change.location, (None, change.name), (None, change.before.name if change.before else change.name)]
            if any(record.number <= followed.get(key, -1) for key in keys):
                yield Blame(record, change)
                earlier = [(change.before, record.number - 1)] if change.before else []
                for source, origin in [*earlier, *list_parents(record, change)]:
                    if isinstance(origin, int):
                        location = source.file, source.name
                        followed[location] = max(origin, followed.get(location, -1))


def format_blame(entries: Iterable[Blame]) -> list[str]:
    return format_table(
        (
            entry.record.number,
            entry.record.author,
            entry.record.kind,
            entry.change.name,
            format_digests(entry.change),
            _format_sources(entry),
            entry.record.message,
        )
        for entry in entries
    )


def _format_sources(entry: Blame) -> str:
    change, provenance = entry.change, format_provenance(entry.change)
    if change.certificate or not change.after or not (derivation := find_derivation(entry.record, change.name)):
        return provenance
    parents = ", ".join(str(parent).removeprefix(f"{change.name} of ") for parent in derivation.parents)
    return f"{derivation.expression.get('op')}({_LONG_DIGEST.sub(r'\1', parents)}); {provenance}"
