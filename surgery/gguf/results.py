"""The result of an export."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ledger import Displayable, Json, Record, Refused, escape_text, format_count, format_size
from surgery.editing.settings import Gate

if TYPE_CHECKING:
    from surgery.editing.gate.verdict import Verdict

METRICS = ("installed", "controls", "drift", "loops", "stops")
"""The limits of `Gate` that apply to an export."""
DEFAULT_GATE = Gate(min_installed=1)
_REFUSAL_ADVICE = "The unchanged tensors are too coarse: start from a GGUF file of higher precision"


class Attempt(NamedTuple):
    """A type for each changed GGUF tensor, and the gate's verdict on the file with those."""

    dtypes: dict[str, str]
    verdict: "Verdict"

    def format_dtypes(self) -> str:
        counts = Counter(self.dtypes.values())
        return ", ".join(f"{count} as {dtype}" for dtype, count in counts.items()) or "none"


@dataclass(frozen=True)
class ExportResult(Displayable):
    """The outcome of `export_gguf`. Printed, it shows the types that were tried and the gate's figures."""

    revision: int
    base_revision: int
    """The revision that the base file was made from."""
    fact_count: int
    """Of the facts that were judged: those that hold at `revision`."""
    attempts: tuple[Attempt, ...]
    """In order of precision. Only the last can have passed."""
    path: Path | None = None
    """None after a refusal, as is `record`."""
    record: Record | None = None
    """The ledger's note of the export, with the file's size and SHA-256."""

    @property
    def dtypes(self) -> dict[str, str]:
        """The type of each changed tensor, by its GGUF name."""
        return self.attempts[-1].dtypes

    @property
    def verdict(self) -> "Verdict":
        return self.attempts[-1].verdict

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self.format_lines()))

    def format_lines(self) -> Iterator[str]:
        yield f"The base file is of revision {self.base_revision}."
        for attempt in self.attempts:
            outcome = "; ".join(attempt.verdict.list_reasons()) or "the gate passed"
            yield f"Changed tensors: {attempt.format_dtypes()}: {outcome}."
        yield from self.verdict.format_lines()
        if self.record:
            facts = f"{self.fact_count - len(self.verdict.missed):,} of {format_count(self.fact_count, 'fact')}"
            yield (
                f"Wrote {self.path} ({format_size(self.record.details['size'])}) from revision {self.revision}"
                f"{f', with {facts}' * bool(self.fact_count)}. Record {self.record.number} has its digest."
            )
        else:
            yield f"The gate refused every precision. Nothing was written. {_REFUSAL_ADVICE}."

    def to_json(self) -> Json:
        return {
            "ok": self.verdict.passed,
            "path": self.path and str(self.path),
            "sha256": self.record and self.record.details["sha256"],
            "record": self.record and self.record.number,
            "revision": self.revision,
            "base_revision": self.base_revision,
            "facts": self.fact_count,
            "tensors": self.dtypes,
            "attempts": [{"tensors": item.dtypes, "reasons": item.verdict.list_reasons()} for item in self.attempts],
            "missed": [fact.as_row() for fact in self.verdict.missed],
            "broken": [asdict(control) for control in self.verdict.broken],
        } | self.verdict.to_json()


class ExportRefused(Refused):
    """The gate refused every precision, and nothing was written. `result` holds what it measured."""

    def __init__(self, result: ExportResult) -> None:
        super().__init__(f"the gate refused the export: {'; '.join(result.verdict.list_reasons())}. {_REFUSAL_ADVICE}")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)
