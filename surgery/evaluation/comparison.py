"""How differently two models behave. Certificates say whose bytes a model holds, and this says what they do."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ledger
from ledger import Criterion, Displayable, Refused, Revision, StrPath, UsageError, find_unmet, format_count
from surgery.data.tables import MAX_ROWS, read_table, read_text
from surgery.data.validation import convert_all_rows
from surgery.data.vocabulary import require_same_vocabulary

METRICS = ("kl", "max_logit_error", "top1_agreement")

DEFAULT_PROMPTS = (
    "The river rose through the night, and by morning the lower streets of the town were",
    "Photosynthesis turns water and carbon dioxide into sugar, using energy from",
    "def mean(values):\n    return sum(values) / len(",
    "The capital of Japan is Tokyo, and the capital of Canada is",
    "If a train covers 180 kilometres in 2 hours, its average speed is",
    '"I never said that," she replied, setting down her cup. "What I said was',
    "To make the dough, mix the flour with a pinch of salt, then add",
    "In 1969, two astronauts became the first people to walk on",
    "La biblioteca abre a las nueve de la mañana y cierra a las",
    "Question: Why does ice float on water?\nAnswer: Because",
)


@dataclass(frozen=True)
class Comparison(Displayable):
    """The second model against the first, at every token of every prompt, computed in float32."""

    kl: float
    """The mean of KL(first ‖ second), in nats."""
    max_logit_error: float
    top1_agreement: float
    prompts: int
    tokens: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def require(self, criteria: Iterable[Criterion]) -> "Comparison":
        """Return this comparison if it meets every criterion, and otherwise raise `Refused`."""
        if unmet := find_unmet(criteria, self.to_json()):
            raise Refused(f"not met: {', '.join(map(str, unmet))}. Measured: {self}")
        return self

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.3g}, largest logit error {self.max_logit_error:.3g}, top-1 agreement "
            f"{self.top1_agreement:.4g}, over {format_count(self.tokens, 'token')} "
            f"of {format_count(self.prompts, 'prompt')}"
        )


def compare(
    model: StrPath,
    other: StrPath | None = None,
    *,
    base: Revision = None,
    rev: Revision = None,
    prompts: Sequence[str] | None = None,
) -> Comparison:
    """Measure how differently two models, or two revisions of one, behave.

    Args:
        model: The first model: a directory, tracked or not, or a Hub id.
        other: The second. Without it, both are revisions of `model`, by default on either side of its last change.
        base: The revision of `model`.
        rev: The revision of `other`.
        prompts: The texts to run. By default ten built-in ones.

    Raises:
        UsageError: The vocabularies differ, a prompt is empty or too long, or `model` has no change to compare across.
        Refused: A logit isn't finite, or torch is set to lower the precision of float32 products.
    """
    if other is None:
        repository, other = ledger.open(model), model
        rev = repository.record(rev)
        if base is None:
            changes = (record.number for record in repository.log()[rev.number : 0 : -1] if record.changes)
            if (last_change := next(changes, None)) is None:
                raise UsageError(f"{model} has no change up to revision {rev.number}: name a second model")
            base = last_change - 1
    return compare_checkpoints(ledger.Donor(model, base), ledger.Donor(other, rev), prompts)


def compare_checkpoints(
    first: ledger.Donor, second: ledger.Donor, prompts: Sequence[str] | None, *, hosts_only: bool = False
) -> Comparison:
    """With `hosts_only`, a directory is read as stock transformers reads it, without its grafts."""
    texts = DEFAULT_PROMPTS if prompts is None else prompts
    if isinstance(texts, str) or not 0 < len(texts) <= MAX_ROWS or not all(isinstance(t, str) and t for t in texts):
        raise UsageError(f"prompts must be a list of 1 to {MAX_ROWS:,} texts, none of them empty")
    require_same_vocabulary(first, second)

    from surgery.evaluation.model_divergence import measure_divergence

    kl, error, agreement, tokens = measure_divergence(first, second, texts, hosts_only)
    return Comparison(kl, error, agreement, len(texts), tokens)


def parse_criteria(texts: Iterable[str]) -> tuple[Criterion, ...]:
    """Criteria on a comparison, from texts such as "kl <= 0.01"."""
    criteria = tuple(map(Criterion.parse, texts))
    if unknown := [criterion.metric for criterion in criteria if criterion.metric not in METRICS]:
        raise UsageError(f"a comparison has no metric {unknown[0]!r}: it gives {', '.join(METRICS)}")
    return criteria


def read_prompts(path: StrPath) -> list[str]:
    """From a table with the column `prompt`, or from any other file, one a line."""
    path = Path(os.path.expanduser(path))
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        return convert_all_rows(read_table(path, ("prompt", "text")), lambda row: row.get_text("prompt", "text"))
    if not (lines := [line.strip() for line in read_text(path).split("\n") if line.strip()]):
        raise UsageError(f"{path} has no prompts")
    return lines
