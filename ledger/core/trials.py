"""A trial in the history: its declaration, then for each attempt a start and either a verdict or an abort.

The rules, which `parse_trials` holds every record to:

- A name is declared once. Its arms include a control, and they share one set of conditions.
- An attempt names its declaration by digest, and is numbered by its position in the chain.
- A verdict is the declared criteria applied to its figures. An abort has no metrics.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from ledger.core.criteria import Criterion
from ledger.core.records import Record
from ledger.core.segments import Json
from ledger.errors import IntegrityError, Refused, UsageError
from ledger.utils.notebook import Displayable

DECLARATION, START, VERDICT, ABORT = "trial-declared", "trial-started", "trial-verdict", "trial-aborted"
CONDITIONS = {"base": "base checkpoint", "cursor": "data cursor", "seed": "seed", "training": "training contract"}

_METRIC_LABEL = re.compile(r"(?P<label>(?P<metric>\w+)\[(?P<arm>\w+)(?:-(?P<other>\w+))?\])(?:\.(?P<end>low|high))?")


class ArmKind(StrEnum):
    """What an arm of a trial does with its intervention."""

    CONTROL = "control"
    """Does nothing."""
    SHADOW = "shadow"
    """Computes the intervention and records its digests, and applies nothing."""
    APPLY = "apply"


class Mismatch(Refused):
    """A trial's arms don't share a condition, so a difference between them wouldn't be the intervention's."""

    def __init__(self, condition: str, detail: str) -> None:
        super().__init__(f"the arms don't share one {CONDITIONS[condition]}: {detail}")
        self.condition = condition


@dataclass(frozen=True)
class Estimate:
    """A mean over examples, with its confidence interval."""

    value: float
    low: float
    high: float


def require_same_conditions(conditions: Mapping[str, Json]) -> Json:
    """The conditions of all these arms, or a Mismatch."""
    (first, shared), *others = conditions.items()
    for arm, arm_conditions in others:
        for name in CONDITIONS:
            for json_path, first_text, second_text in iter_json_differences(shared[name], arm_conditions[name], name):
                raise Mismatch(name, f"{json_path} is {first_text} in {first} and {second_text} in {arm}")
    return shared


def format_metric_label(metric: str, arm: str, other: str | None = None) -> str:
    """`loss[real]` is an arm's mean, and `loss[real-noise]` a paired difference."""
    return f"{metric}[{arm}]" if other is None else f"{metric}[{arm}-{other}]"


@dataclass(frozen=True)
class Declaration:
    """The arms, metrics and criteria of a trial, signed before it runs. Raises UsageError if they are invalid."""

    name: str
    arms: Sequence[Json]
    """Each has a `name`, a `kind` and its `intervention`."""
    metrics: Sequence[Json]
    """Each has a `name`, and the `arms` in which it is measured."""
    criteria: Sequence[Criterion]
    conditions: Json
    confidence: float

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise UsageError("a trial needs a name, on one line")
        for description, rows in (("arm", self.arms), ("metric", self.metrics)):
            names = [row["name"] for row in rows]
            if len(set(names)) < len(names) or not all(re.fullmatch(r"\w{1,64}", name) for name in names):
                raise UsageError(f"each {description} needs a name of its own, in letters, digits and _: not {names}")
        if {ArmKind.CONTROL} >= (kinds := {arm["kind"] for arm in self.arms}) or ArmKind.CONTROL not in kinds:
            raise UsageError("a trial needs a control arm, without which there is no verdict, and an arm to compare")
        if not self.criteria:
            raise UsageError("a trial needs a criterion")
        if not 0.5 <= self.confidence < 1:
            raise UsageError(f"the confidence must be from 0.5 to under 1, not {self.confidence}")
        self.list_comparisons()

    @classmethod
    def from_json(cls, fields: Json) -> "Declaration":
        parsed: Json = {"criteria": [Criterion(**item) for item in fields["criteria"]]}
        return cls(**fields | parsed)

    def to_json(self) -> Json:
        return vars(self) | {"criteria": [criterion.to_json() for criterion in self.criteria]}

    def list_comparisons(self) -> list[tuple[str, str, str | None]]:
        """Each (metric, arm, other) that a verdict reports: the arms, each against the control, and the criteria's."""
        control = next(arm["name"] for arm in self.arms if arm["kind"] == ArmKind.CONTROL)
        measured = {metric["name"]: metric["arms"] for metric in self.metrics}
        comparisons: list[tuple[str, str, str | None]] = [
            (name, arm, None) for name in measured for arm in measured[name]
        ]
        comparisons += [
            (metric, arm, control) for metric, arm, _ in comparisons if arm != control and control in measured[metric]
        ]
        for criterion in self.criteria:
            match = _METRIC_LABEL.fullmatch(criterion.metric)
            arms = measured.get(match["metric"], ()) if match else ()
            if not match or match["arm"] not in arms or match["other"] not in (None, *set(arms) - {match["arm"]}):
                raise UsageError(
                    f"this trial has no metric {criterion.metric!r}. "
                    f"It has {', '.join(format_metric_label(*item) for item in comparisons)}"
                    ", and the difference of any two arms. Add .low or .high for an end of the interval"
                )
            comparisons.append((match["metric"], match["arm"], match["other"]))
        return sorted(dict.fromkeys(comparisons), key=lambda item: list(measured).index(item[0]))

    def evaluate_criteria(self, estimates: Mapping[str, Estimate]) -> list[tuple[Criterion, float, bool]]:
        """Each criterion with its metric's value, and whether it holds."""
        results = []
        for criterion in self.criteria:
            name, _, end = criterion.metric.partition(".")
            value = getattr(estimates[name], end or "value")
            results.append((criterion, value, criterion.holds(value)))
        return results


@dataclass(frozen=True)
class Attempt(Displayable):
    """One run of a declared trial: its start record, and its verdict or abort."""

    declaration: Declaration
    number: int
    """Counted from 1."""
    start: Record
    end: Record | None = None
    """Its verdict or abort. None while it runs, and for ever if it was killed."""

    def __str__(self) -> str:
        position = f"attempt {self.number}, record {(self.end or self.start).number}"
        return f"Trial {self.declaration.name}: {self.outcome} ({position})"

    @property
    def earlier(self) -> list[str]:
        """Trials under other names that had already been attempted on the same weights."""
        return list(self.start.details["earlier"])

    @property
    def outcome(self) -> str:
        """`passed`, `failed`, `aborted` or `unfinished`."""
        if self.end is None or self.end.kind == ABORT:
            return "aborted" if self.end else "unfinished"
        return "passed" if all(holds for _, _, holds in self.criterion_results) else "failed"

    @property
    def figures(self) -> dict[str, Estimate]:
        if self.end is None or self.end.kind == ABORT:
            return {}
        names = (format_metric_label(*item) for item in self.declaration.list_comparisons())
        return {name: Estimate(**self.end.details["figures"][name]) for name in names}

    @property
    def criterion_results(self) -> list[tuple[Criterion, float, bool]]:
        return self.declaration.evaluate_criteria(estimates) if (estimates := self.figures) else []

    def to_json(self) -> Json:
        end_details = self.end.details if self.end else {}
        return {
            "trial": self.declaration.name,
            "attempt": self.number,
            "outcome": self.outcome,
            "record": (self.end or self.start).number,
            "earlier": self.earlier,
            "criteria": [
                item.to_json() | {"value": value, "holds": holds} for item, value, holds in self.criterion_results
            ],
        } | {key: end_details[key] for key in ("passed", "figures", "arms", "cause") if key in end_details}


@dataclass(frozen=True)
class DeclaredTrial(Displayable):
    """A declaration with its record and its attempts, oldest first."""

    declaration: Declaration
    record: Record
    attempts: list[Attempt] = field(default_factory=list)

    def __str__(self) -> str:
        criteria = ", ".join(map(str, self.declaration.criteria))
        declared = f"Trial {self.declaration.name}, declared in record {self.record.number}: {criteria}"
        return "\n".join([declared, *map(str, self.attempts)])


def parse_trials(records: Iterable[Record]) -> dict[str, DeclaredTrial]:
    """Every trial by name, with its attempts. Each verdict is computed again from its declaration."""
    trials: dict[str, DeclaredTrial] = {}
    declared: dict[str, DeclaredTrial] = {}
    running: dict[str, tuple[DeclaredTrial, int]] = {}
    for record in records:
        try:
            if record.kind == DECLARATION:
                trial = DeclaredTrial(Declaration.from_json(record.details), record)
                # Of two declarations that raced for a name, the first stands, and no attempt may name the second.
                if trials.setdefault(trial.declaration.name, trial) is trial:
                    declared[record.digest] = trial
            elif record.kind == START:
                trial = declared[record.details["declaration"]]
                running[record.digest] = trial, len(trial.attempts)
                trial.attempts.append(Attempt(trial.declaration, len(trial.attempts) + 1, record))
            elif record.kind in (VERDICT, ABORT):
                trial, index = running.pop(record.details["attempt"])
                attempt = trial.attempts[index] = replace(trial.attempts[index], end=record)
                if record.kind == VERDICT and record.details["passed"] != (attempt.outcome == "passed"):
                    raise ValueError("its verdict isn't what the declared criteria give")
        except (LookupError, TypeError, ValueError, UsageError) as error:
            raise IntegrityError(f"record {record.number} breaks the rules of a trial: {error}") from None
    return trials


def iter_json_differences(first: Any, second: Any, json_path: str = "") -> Iterator[tuple[str, str, str]]:
    """Each path at which two JSON values differ, with both sides in short."""
    if isinstance(first, list) and isinstance(second, list):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from iter_json_differences(first.get(key), second.get(key), f"{json_path}.{key}".lstrip("."))
    elif first != second:
        first_text, second_text = (
            re.sub(r"(?<=[0-9a-f]{12})[0-9a-f]{52}", "", json.dumps(item))[:80] for item in (first, second)
        )
        yield json_path, first_text, second_text
