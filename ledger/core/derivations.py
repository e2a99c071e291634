"""Derivations: a record's claim that a tensor was computed from other tensors, such as by a merge.

`details.made` holds an expression tree for each such tensor, and `details.made_with` names the evaluator of those
trees. The ledger reads their leaves, which are stored tensors, and leaves the operations to the evaluator.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ledger.core.certificates import list_certificate_sources
from ledger.core.changes import Changed
from ledger.core.records import Record
from ledger.core.segments import Json, Tensor
from ledger.errors import ProvenanceError


class Parent(NamedTuple):
    """A leaf of a derivation. `origin` is a revision of the same ledger, or the name of another model."""

    tensor: Tensor
    origin: int | str

    @classmethod
    def from_json(cls, leaf: Json) -> "Parent":
        origin = leaf.get("revision", leaf["origin"])
        if not isinstance(origin, int | str):
            raise TypeError("an origin is a revision or a name")
        return cls(Tensor.from_json(leaf["file"], leaf["name"], leaf), origin)

    def to_json(self) -> Json:
        origin = {"revision" if isinstance(self.origin, int) else "origin": self.origin}
        return origin | {"file": self.tensor.file, "name": self.tensor.name} | self.tensor.to_json()

    def __str__(self) -> str:
        return f"{self.tensor.name} of {f'revision {self.origin}' if isinstance(self.origin, int) else self.origin}"


class Derivation(NamedTuple):
    evaluator: str
    expression: Json
    parents: list[Parent]


def find_derivation(record: Record, name: str | None) -> Derivation | None:
    """How `record` says that it computed the tensor `name`. Raises ProvenanceError if that claim is malformed."""
    evaluator, expressions = record.details.get("made_with"), record.details.get("made")
    if not isinstance(evaluator, str) or not isinstance(expressions, dict) or name not in expressions:
        return None
    try:
        parents = map(Parent.from_json, iter_leaves(expressions[name]))
        return Derivation(evaluator, expressions[name], list(dict.fromkeys(parents)))
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ProvenanceError(f"the derivation of {name} in record {record.number} is malformed: {error!r}") from None


def list_parents(record: Record, change: Changed) -> list[Parent]:
    """The tensors that a change's certificate or derivation names."""
    if change.certificate is not None:
        return [Parent(*source) for source in list_certificate_sources(change.certificate)]
    derivation = find_derivation(record, change.name) if change.after else None
    return derivation.parents if derivation else []


def iter_leaves(node: Json) -> Iterator[Json]:
    if "op" not in node:
        yield node
    for child in node.get("inputs", ()):
        yield from iter_leaves(child)
