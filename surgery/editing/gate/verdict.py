"""The gate's result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ledger import Criterion, Displayable, escape_text, find_unmet, format_table
from surgery.data.facts import Control, Fact
from surgery.editing.gate.replies import ReplyPair


@dataclass(frozen=True)
class Verdict(Displayable):
    """What the gate measured, the limits, and which facts, controls and replies failed."""

    figures: dict[str, float | None]
    """By metric. None stands for a figure that isn't finite."""
    criteria: tuple[Criterion, ...]
    missed: tuple[Fact, ...] = ()
    """New facts that greedy decoding doesn't give."""
    lost: tuple[Fact, ...] = ()
    """Earlier facts that it no longer gives."""
    broken: tuple[Control, ...] = ()
    """Controls that held before the edit and don't after it."""
    ignored: tuple[Control, ...] = ()
    """Controls that didn't hold before the edit, and so can't be kept."""
    retained: tuple[Fact, ...] = ()
    """Facts that were to be retracted and still hold."""
    replies: tuple[ReplyPair, ...] = ()
    """A few replies before and after: to facts' prompts, to another question, and about another subject."""
    spoiled: tuple[ReplyPair, ...] = ()
    """The held-out questions whose replies count against `related` or `neighbours`."""

    def with_retained(self, facts: Sequence[Fact]) -> "Verdict":
        """The verdict on a retraction, prompts has one more limit."""
        criteria = (*self.criteria, Criterion("retained", "<=", 0))
        return replace(self, figures=self.figures | {"retained": len(facts)}, criteria=criteria, retained=tuple(facts))

    @property
    def failed(self) -> list[Criterion]:
        return find_unmet(self.criteria, self.figures)

    @property
    def passed(self) -> bool:
        return not self.failed

    def list_reasons(self) -> list[str]:
        failures_by_metric: dict[str, Sequence[Fact | Control | ReplyPair]] = {
            "installed": self.missed,
            "kept": self.lost,
            "controls": self.broken,
            "retained": self.retained,
        }
        lines = []
        for criterion in self.failed:
            value, failures = self.figures[criterion.metric], failures_by_metric.get(criterion.metric, ())
            text = "isn't finite" if value is None else f"is {value:.3g}"
            prompts = ", ".join([repr(failure.prompt) for failure in failures[:5]] + ["..."] * (len(failures) > 5))
            limit = f"must be {criterion.comparison} {criterion.threshold:g}"
            lines.append(f"{criterion.metric} {text} and {limit}" + (f" (failing: {prompts})" if prompts else ""))
        return lines

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self.format_lines()))

    def format_lines(self) -> Iterator[str]:
        rows = []
        for criterion in self.criteria:
            value, limit = self.figures[criterion.metric], f"{criterion.comparison} {criterion.threshold:g}"
            text = "not finite" if value is None else f"{value:z.4f}"
            rows.append((f"  {criterion.metric}", text, limit, "ok" if criterion.holds(value) else "FAILED"))
        yield from format_table(rows)
        for label, group in {"not installed": self.missed, "lost": self.lost, "not retracted": self.retained}.items():
            yield from (f"{label}: {fact.prompt} -> {fact.target}" for fact in group)
        for label, controls in (("broken control", self.broken), ("control that failed before", self.ignored)):
            yield from (f"{label}: {control.prompt} -> {control.answer}" for control in controls)
        for pair in self.replies + tuple(pair for pair in self.spoiled[:3] if pair not in self.replies):
            yield f"{'spoiled: ' * (pair in self.spoiled)}{pair.prompt}"
            yield from (
                f"  {label} {_shorten(text)}" for label, text in (("before:", pair.before), ("after: ", pair.after))
            )

    def to_json(self) -> dict[str, Any]:
        """The part that can be public: figures and limits, and no text."""
        return {"figures": self.figures, "criteria": [criterion.to_json() for criterion in self.criteria]}


def _shorten(text: str, length: int = 110) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else text[: length - 3] + "..."
