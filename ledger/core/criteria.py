"""Limits as data, so that one can be set by a user, kept in a record and evaluated again from it."""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ledger.errors import UsageError

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, ">": operator.gt}


@dataclass(frozen=True)
class Criterion:
    """A bound on one named metric, such as `Criterion("drift", "<=", 0.1)`."""

    metric: str
    comparison: str
    threshold: float

    def __post_init__(self) -> None:
        if self.comparison not in COMPARISONS:
            raise UsageError(f"{self.metric} must be compared with one of {' '.join(COMPARISONS)}")
        if type(self.threshold) not in (int, float) or not math.isfinite(self.threshold):
            raise UsageError(f"the limit on {self.metric} must be a finite number, not {self.threshold!r}")

    @classmethod
    def parse(cls, text: str) -> "Criterion":
        """Parse the output of `str`, such as `drift <= 0.1`. Raises UsageError for other `text`."""
        try:
            metric, comparison, threshold = re.split("([<>]=?)", text)
            return cls("".join(metric.split()), comparison, float(threshold))
        except ValueError:
            raise UsageError(f"{text!r} is no criterion: write a metric, one of < <= >= >, and a number") from None

    def __str__(self) -> str:
        return f"{self.metric} {self.comparison} {self.threshold:g}"

    def holds(self, value: float | None) -> bool:
        """A value that is missing or isn't finite meets no criterion."""
        return value is not None and math.isfinite(value) and COMPARISONS[self.comparison](value, self.threshold)

    def to_json(self) -> dict[str, Any]:
        """Return the fields, which `Criterion(**fields)` accepts."""
        return asdict(self)


def find_unmet(criteria: Iterable[Criterion], metrics: Mapping[str, float | None]) -> list[Criterion]:
    """Return the `criteria` that `metrics` doesn't meet. A missing or non-finite value meets none."""
    return [criterion for criterion in criteria if not criterion.holds(metrics.get(criterion.metric))]
