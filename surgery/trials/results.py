"""A trial's verdict, as text, as JSON and as a plot."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ledger import ArmKind, Attempt, Displayable, Estimate, Json, Record, create_directory, format_table
from surgery.evaluation.shadows import format_shadow_changes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from surgery.evaluation.metrics import Values
    from surgery.models.versioned import VersionedModel


@dataclass(frozen=True)
class TrialResult(Displayable):
    """The verdict of one attempt, as `Trial.run` returns it."""

    attempt: Attempt
    values: Mapping[str, Mapping[str, "Values"]] = field(repr=False)
    """Each example's value, by arm and metric."""
    specimens: Mapping[str, "VersionedModel"] = field(repr=False)
    """In a trial on a specimen, each arm's model, at the revision that was measured."""
    kept: Record | None = None
    """The record that made the arm `keep` the head."""

    @property
    def passed(self) -> bool:
        return self.attempt.outcome == "passed"

    @property
    def figures(self) -> dict[str, Estimate]:
        """Each mean and paired difference with its interval, by a label such as `loss[real-control]`."""
        return self.attempt.figures

    def to_json(self) -> Json:
        return self.attempt.to_json() | ({"kept": self.kept.number} if self.kept else {})

    def table(self) -> list[str]:
        """The lines that `surgery trial` prints."""
        lines = list(format_attempt(self.attempt))
        if self.kept:
            undo = f"`ledger rollback --to {self.attempt.start.number}` undoes it"
            lines += ["", f"Record {self.kept.number}: {self.kept.message}. {undo}"]
        return lines

    def __str__(self) -> str:
        return "\n".join(self.table())

    def plot(self) -> "Figure":
        """Each metric's paired differences with their intervals, or its means if it has none."""
        from matplotlib.figure import Figure

        declaration, panels = self.attempt.declaration, {}
        for metric in declaration.metrics:
            estimates = {label: e for label, e in self.figures.items() if label.startswith(f"{metric['name']}[")}
            panels[metric["name"]] = {label: e for label, e in estimates.items() if "-" in label} or estimates
        heights = [len(rows) + 1 for rows in panels.values()]
        figure = Figure(figsize=(7, 1 + 0.45 * sum(heights)), dpi=150, layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, rows in zip(grid[:, 0], panels.values(), strict=True):
            means, half_widths = [e.value for e in rows.values()], [e.high - e.value for e in rows.values()]
            axes.errorbar(means, range(len(rows)), xerr=half_widths, fmt="o", color="#0072b2", capsize=3)
            axes.axvline(0, color="black", linewidth=0.8)
            axes.set_yticks(range(len(rows)), list(rows))
            axes.set_ylim(len(rows) - 0.5, -0.5)
            axes.spines[["top", "right"]].set_visible(False)
        grid[-1, 0].set_xlabel(f"mean and {100 * declaration.confidence:g}% interval")
        figure.suptitle(_format_headline(self.attempt), parse_math=False)
        return figure

    def save(self, directory: Path) -> None:
        """Create `directory`, with `result.json` and `result.png` in it."""
        values = {arm: {metric: row.tolist() for metric, row in rows.items()} for arm, rows in self.values.items()}
        report = self.to_json() | {"declaration": self.attempt.declaration.to_json(), "values": values}
        with create_directory(directory.resolve()) as temporary_directory:
            (temporary_directory / "result.json").write_text(json.dumps(report, indent=1) + "\n")
            self.plot().savefig(temporary_directory / "result.png")


def format_attempt(attempt: Attempt) -> Iterator[str]:
    yield _format_headline(attempt)
    if attempt.earlier:
        yield f"Earlier trials of these weights: {', '.join(attempt.earlier)}"
    if attempt.end and "cause" in attempt.end.details:
        yield f"Cause: {attempt.end.details['cause']}"
    if attempt.end is None or not attempt.figures:
        return
    rows = [(name, f"{e.value:.6g}", f"{e.low:.6g} to {e.high:.6g}") for name, e in attempt.figures.items()]
    header = ("figure", "mean", f"{100 * attempt.declaration.confidence:g}% interval")
    yield from ("", *format_table([header, *rows]))
    checks = [(name, f"{value:.6g}", "met" if met else "missed") for name, value, met in attempt.criterion_results]
    yield from ("", *format_table([("criterion", "value", ""), *checks]))
    for arm in (arm["name"] for arm in attempt.declaration.arms if arm["kind"] == ArmKind.SHADOW):
        changes = attempt.end.details["arms"][arm]["intervention"]
        yield from ("", f"{arm} would change:", *format_shadow_changes(changes))


def _format_headline(attempt: Attempt) -> str:
    location = f"attempt {attempt.number}, record {(attempt.end or attempt.start).number}"
    return f"Trial {attempt.declaration.name}: {attempt.outcome} ({location})"
