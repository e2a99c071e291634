"""A tensor's future value, as an expression over donors' tensors. Nothing is read until it is evaluated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ledger
from ledger import UsageError
from surgery.merging.backends import Backend

MAX_OPERATIONS = 100


@dataclass(frozen=True, eq=False)
class Expression:
    dtype: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.operation_count > MAX_OPERATIONS:
            raise UsageError(f"one tensor would take more than {MAX_OPERATIONS} operations: split the recipe")

    @property
    def inputs(self) -> Sequence["Expression"]:
        return ()

    @property
    def byte_count(self) -> int:
        return ledger.count_bits(self.dtype, self.shape) // 8

    @cached_property
    def operation_count(self) -> int:
        return bool(self.inputs) + sum(operand.operation_count for operand in self.inputs)

    def iter_leaves(self) -> Iterator["Stored"]:
        return (leaf for operand in self.inputs for leaf in operand.iter_leaves())

    @property
    def is_certifiable(self) -> bool:
        """Whether every byte is a donor's byte."""
        return False

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Stored(Expression):
    """A donor's tensor."""

    donor: ledger.Donor
    name: str

    def iter_leaves(self) -> Iterator["Stored"]:
        yield self

    @property
    def is_certifiable(self) -> bool:
        return True

    @property
    def source(self) -> ledger.Source:
        return self.donor.source(self.name)


@dataclass(frozen=True, eq=False)
class Supplied(Expression):
    """A tensor whose bytes `read` returns, already verified."""

    read: Callable[[], Any]


Slice = tuple[Expression, int]
"""An expression, and an index along one of its axes."""


@dataclass(frozen=True, eq=False)
class Sliced(Expression):
    """Slices of other expressions, stacked along `axis`."""

    axis: int
    slices: tuple[Slice, ...]

    @cached_property
    def index_maps(self) -> dict[Expression, tuple[list[int], list[int]]]:
        """For each input, the indices of its slices in it and in the result."""
        index_maps: dict[Expression, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for target_index, (operand, source_index) in enumerate(self.slices):
            index_maps[operand][0].append(source_index)
            index_maps[operand][1].append(target_index)
        return dict(index_maps)

    @property
    def inputs(self) -> Sequence[Expression]:
        return list(self.index_maps)

    @property
    def is_certifiable(self) -> bool:
        return all(isinstance(operand, Stored) for operand in self.inputs) and not self.has_repeats

    @cached_property
    def has_repeats(self) -> bool:
        return len(set(self.slices)) != len(self.slices)


class Operation(NamedTuple):
    """A function that gives new values. `compute` takes the `Computed` expression and its operands' arrays.

    It must give the same bytes on every machine, in every later release: `verify --deep` runs it again.
    """

    name: str
    compute: Callable[["Computed", list[Any], Backend], Any]


@dataclass(frozen=True, eq=False)
class Computed(Expression):
    """New values. `settings` are JSON values, which the record holds."""

    operation: Operation
    settings: dict[str, Any]
    operands: tuple[Expression, ...] = ()

    @property
    def inputs(self) -> Sequence[Expression]:
        return self.operands


def split_slices(expression: Expression, axis: int) -> list[Slice]:
    """Slices of a `Sliced` refer to its inputs, so that any number of steps gives one certificate."""
    if isinstance(expression, Sliced) and expression.axis == axis:
        return list(expression.slices)
    return [(expression, index) for index in range(expression.shape[axis])]


def join_slices(slices: Sequence[Slice], axis: int, *, allow_repeats: bool = False) -> Expression:
    first = slices[0][0]
    if not allow_repeats and len(set(slices)) != len(slices):
        raise ledger.ProvenanceError("the map isn't one-to-one: it uses a neuron twice in one layer")
    if list(slices) == split_slices(first, axis):
        return first
    return Sliced(first.dtype, (*first.shape[:axis], len(slices), *first.shape[axis + 1 :]), axis, tuple(slices))


def hash_leaves(expressions: Iterable[Expression]) -> None:
    """Hash the stored tensors that `expressions` refer to, in one parallel batch for each donor."""
    names_by_donor = defaultdict(list)
    for leaf in (leaf for expression in expressions for leaf in expression.iter_leaves()):
        names_by_donor[leaf.donor].append(leaf.name)
    for donor, names in names_by_donor.items():
        donor.sources(names)
