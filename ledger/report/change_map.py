"""The map of what changed: layers down, modules across."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from ledger.core.state import State
from ledger.operations.diff.entries import DiffEntry, get_natural_sort_key, split_tensor_name

SHADES = ("under 0.01%", "0.01%", "0.1%", "1%", "10%", "100% or more")


@dataclass
class Cell:
    changes: list[DiffEntry] = field(default_factory=list)

    @cached_property
    def relative(self) -> float | None:
        """The furthest that one of its tensors moved, against its old norm. None if that can't be said of them all."""
        moves = [(change.drift or {}).get("relative") for change in self.changes]
        return None if None in moves else max((move for move in moves if move is not None), default=0)

    @property
    def shade(self) -> int | None:
        if self.relative is None:
            return None
        return min(len(SHADES) - 1, max(0, math.floor(math.log10(max(self.relative, 1e-9))) + 5))


@dataclass(frozen=True)
class ChangeMap:
    layers: dict[str, dict[str, Cell]]
    others: list[DiffEntry]
    """Changes outside the layers, such as to the embeddings or to config.json."""
    changed: int
    shades = SHADES

    @property
    def modules(self) -> set[str]:
        return {module for cells in self.layers.values() for module in cells}

    def select_layers(self, limit: int) -> list[str]:
        """At most `limit` layers in their order, of which the changed ones take precedence."""
        ranked = sorted(self.layers, key=lambda layer: not any(cell.changes for cell in self.layers[layer].values()))
        return sorted(ranked[:limit], key=get_natural_sort_key)

    def select_modules(self, limit: int) -> list[str]:
        changed = {module for cells in self.layers.values() for module, cell in cells.items() if cell.changes}
        return sorted(sorted(self.modules, key=lambda module: (module not in changed, module))[:limit])


def build_change_map(state: State, changes: Iterable[DiffEntry]) -> ChangeMap:
    layers: dict[str, dict[str, Cell]] = defaultdict(lambda: defaultdict(Cell))
    for layer, module in (split_tensor_name(tensor.name) for tensor in state.tensors()):
        if layer is not None:
            layers[layer].setdefault(module, Cell())
    others: list[DiffEntry] = []
    changed = 0
    for change in changes:
        layer, module = split_tensor_name(change.name or "")
        (others if layer is None else layers[layer][module].changes).append(change)
        changed += change.name is not None
    return ChangeMap(
        {layer: dict(layers[layer]) for layer in sorted(layers, key=get_natural_sort_key)}, others, changed
    )
