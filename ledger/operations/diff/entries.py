"""The entries of a diff, and their totals by layer and module."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ledger.core.changes import Changed
from ledger.core.segments import Json, Tensor

_NUMBER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")


@dataclass(frozen=True)
class DiffEntry(Changed):
    """A tensor or file that differs."""

    new_nonfinite: int | None = 0
    """The count of NaN and infinite values that were finite or absent before. None if the bytes are unavailable."""
    same_as: str | None = None
    """For a removed tensor, a tensor of the new side with the same values, such as the one that it is tied to."""
    dropped: bool = False
    """Whether the tensor was removed, and not added again under another name."""
    keys: list[Json] | None = None
    """For a JSON file, each differing value's `path`, `before` and `after`."""

    def to_json(self) -> Json:
        names = ("keys",) if self.name is None else ("new_nonfinite", "dropped", "same_as")
        return super().to_json() | {name: getattr(self, name) for name in names}

    @property
    def tensors(self) -> tuple[Tensor, Tensor] | None:
        """The old and the new tensor, if both exist."""
        return (self.before, self.after) if isinstance(self.before, Tensor) and isinstance(self.after, Tensor) else None

    @property
    def numeric_drift(self) -> Json | None:
        return self.drift if self.drift and self.drift["type"] == "numeric" else None

    @property
    def has_same_values(self) -> bool:
        """Whether only the tensor's file, name or dtype differs."""
        if (tensors := self.tensors) is None:
            return False
        return tensors[0].value == tensors[1].value or (self.numeric_drift or {}).get("changed") == 0


@dataclass
class DriftTotals:
    """The drift of several tensors, taken as one vector."""

    tensor_count: int = 0
    value_count: int = 0
    changed_count: int = 0
    max_abs: float = 0
    l2: float = 0
    old_norm: float = 0

    @property
    def relative(self) -> float | None:
        return self.l2 / self.old_norm if self.old_norm else None


def sum_drifts(entries: Iterable[DiffEntry]) -> DriftTotals:
    totals = DriftTotals()
    for entry in entries:
        if (drift := entry.numeric_drift) and (tensors := entry.tensors):
            totals.tensor_count += 1
            totals.value_count += math.prod(tensors[1].shape)
            totals.changed_count += drift["changed"]
            totals.max_abs = max(totals.max_abs, drift["max_abs"])
            totals.l2 = math.hypot(totals.l2, drift["l2"])
            totals.old_norm = math.hypot(totals.old_norm, drift["l2"] / drift["relative"] if drift["relative"] else 0)
    return totals


def sum_drifts_by(entries: Iterable[DiffEntry], get_group: Callable[[str], str | None]) -> dict[str, DriftTotals]:
    """Return the totals of each group that `get_group` gives for a tensor's name. A component's directory leads it."""
    groups = defaultdict(list)
    for entry in entries:
        if (group := get_group(entry.name or "")) is not None:
            groups["".join(entry.file.rpartition("/")[:2]) + group].append(entry)
    return {group: sum_drifts(members) for group, members in groups.items()}


def split_tensor_name(name: str) -> tuple[str | None, str]:
    """A tensor's layer, which is its name up to the first number, and its module. Experts share a module."""
    match = _NUMBER.search(name)
    layer, rest = (name[: match.end(1)], name[match.end() :]) if match else (None, name)
    return layer, re.sub(r"(^|\.)(weight|bias)$", "", re.sub(r"\b\d+\b", "*", rest)) or rest or "*"


def get_natural_sort_key(text: str | None) -> list[str | int]:
    """Order `layers.2` before `layers.10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", text or ""))]
