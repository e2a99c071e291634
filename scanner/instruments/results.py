"""The base of an instrument's result: a table, a plot, and a record that names the revision measured."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn

import surgery
from ledger import Displayable, Json, Record, Refused, format_table
from surgery.toolkit import VersionedModel

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from matplotlib.figure import Figure

Target = VersionedModel | nn.Module | str | PathLike[str]

BLUE, GREY = "#0072b2", "#909090"


@dataclass
class Measurement[Row: "DataclassInstance"](Displayable, ABC):
    """An instrument's `rows`. `revision` and `record` are None for a plain `nn.Module`, which has no ledger."""

    rows: list[Row]
    settings: Json
    revision: int | None = None
    """The revision that was measured."""
    record: Record | None = field(default=None, repr=False)
    """The note that holds this measurement."""
    state: str | None = field(default=None, repr=False)
    """The digest of that revision's weights and files."""
    instrument: ClassVar[str]

    @classmethod
    def measure_and_record(cls, target: Target, measure_model: Callable[[nn.Module], tuple[list[Row], Json]]) -> Self:
        model = surgery.open(target) if isinstance(target, str | PathLike) else target
        result = cls(*measure_model(model if isinstance(model, nn.Module) else model.model))
        rows = [asdict(row) for row in result.rows]
        if any(isinstance(value, float) and not math.isfinite(value) for row in rows for value in row.values()):
            raise Refused(f"the result of {cls.instrument} is undefined: a state is zero or isn't finite")
        if not isinstance(model, nn.Module):
            model.require_unchanged()
            result.revision, result.state = model.record.number, model.record.state
            details = {"revision": result.revision, "state": result.state, **result.settings, "rows": rows}
            message = f"{cls.instrument} of revision {result.revision}"
            with model.ledger.change(message, kind=cls.instrument, details=details) as change:
                pass
            result.record = change.record
        return result

    def to_json(self) -> Json:
        """The object that the command prints with `--json`."""
        numbers = {"revision": self.revision, "record": self.record and self.record.number}
        return {"instrument": self.instrument, **numbers, **self.settings, "rows": [asdict(row) for row in self.rows]}

    def table(self) -> list[str]:
        """The lines of a text table of `rows`, header first."""
        return format_table(self._format_rows())

    def __str__(self) -> str:
        return "\n".join(self.table())

    def plot(self) -> "Figure":
        """A matplotlib figure of `rows`."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
        axes = figure.subplots()
        self._draw_rows(axes)
        axes.spines[["top", "right"]].set_visible(False)
        suffix = "" if self.revision is None else f" of revision {self.revision}"
        axes.set_title(self.instrument.capitalize() + suffix)
        return figure

    @abstractmethod
    def _format_rows(self) -> Iterator[tuple[object, ...]]: ...

    @abstractmethod
    def _draw_rows(self, axes: Any) -> None: ...


def draw_bars(axes: Any, rows: list[Any], values: list[float], color: object = BLUE, **options: Any) -> None:
    """One horizontal bar for each row's module, from the top down."""
    axes.figure.set_figheight(min(100, 1.3 + 0.19 * len(rows)))
    axes.set_yticks(range(len(rows)), [row.module for row in rows], fontsize=8, parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.barh(range(len(rows)), values, color=color, **options)
