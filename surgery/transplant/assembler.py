"""Execute a plan: evaluate its conditions, and commit it as one record."""

__lazy_modules__ = ["surgery.transplant.evaluation"]

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ledger
from ledger import (
    Displayable,
    Revision,
    StrPath,
    UsageError,
    compute_sha256,
    escape_text,
    forget_head,
    format_count,
    format_table,
    require_empty_directory,
)
from surgery.evaluation.comparison import Comparison, compare_checkpoints
from surgery.transplant.evaluation import evaluate_tensors
from surgery.transplant.expressions import Computed, Expression, Sliced, Stored, hash_leaves
from surgery.transplant.plan import TransplantPlan, compile_recipe
from surgery.transplant.recipe import RecipeLike

_PROVENANCES = ("certified", "measured", "removed", "already_equal")


@dataclass(frozen=True)
class Entry:
    """One tensor of a transplant.

    Attributes:
        provenance: `certified`, `measured`, `removed`, or `already_equal` if the tensor had these bytes before.
        how: Its expression, as text.
        drift: The ledger's measurement, for a `measured` tensor that was recorded.
    """

    name: str
    provenance: str
    how: str
    drift: dict[str, Any] | None = None


@dataclass(frozen=True)
class Transplant(Displayable):
    """The result of `assemble` or `merge`.

    Attributes:
        record: None after a dry run, or if nothing differed.
        tensors: An entry for each tensor that was set or removed.
        config: The settings of config.json that changed, with their new values.
        comparison: The result against the model before, if there are conditions.
    """

    record: ledger.Record | None
    tensors: tuple[Entry, ...]
    config: dict[str, Any]
    comparison: Comparison | None
    dry_run: bool

    def count(self, provenance: str) -> int:
        """The number of tensors that are `certified`, `measured`, `removed` or `already_equal`."""
        return sum(entry.provenance == provenance for entry in self.tensors)

    def to_json(self) -> dict[str, Any]:
        return {
            "dry_run": self.dry_run,
            "record": self.record and self.record.number,
            "digest": self.record and self.record.digest,
            **{provenance: self.count(provenance) for provenance in _PROVENANCES},
            "config": self.config,
            "comparison": self.comparison and self.comparison.to_json(),
            "tensors": [asdict(entry) for entry in self.tensors],
        }

    def format_lines(self) -> Iterator[str]:
        if self.dry_run:
            yield from format_table((row.name, row.provenance.replace("_", " "), row.how) for row in self.tensors)
        yield from (f"config.json: {key} = {json.dumps(value)}" for key, value in self.config.items())
        if self.comparison:
            yield f"Conditions met: {self.comparison}"
        counts = ", ".join(
            f"{self.count(name):,} {name.replace('_', ' ')}" for name in _PROVENANCES if self.count(name)
        )
        summary = f"{format_count(len(self.tensors), 'tensor')}{': ' * bool(counts)}{counts}"
        if self.record:
            yield f"Record {self.record.number} {self.record.digest[:12]}: {self.record.message} ({summary})"
        else:
            yield f"{'Dry run' if self.dry_run else 'Nothing differs'}, so nothing was recorded ({summary})"

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self.format_lines()))


class _EmptyChange(Exception):
    """Aborts a change that would record no difference."""


def assemble(
    folder: StrPath,
    recipe: RecipeLike,
    *,
    source: StrPath | None = None,
    rev: Revision = None,
    message: str | None = None,
    thin: bool = False,
    dry_run: bool = False,
) -> Transplant:
    """Apply a recipe to a tracked directory, or build a new one from another model and the recipe.

    Args:
        folder: The tracked directory to change, or with `source` an absent or empty directory.
        recipe: The path of a TOML file, or the same data as a dictionary.
        source: A directory or Hub id that a new `folder` starts from.
        rev: The revision of `source`. By default its head.
        message: The record's message, which is public. By default the recipe's.
        thin: A new directory keeps no second copy of its weights in the store.
        dry_run: Run every check, and write nothing.

    Returns:
        The record, and each tensor's provenance.

    Raises:
        UsageError: The recipe is invalid, or a step doesn't fit the model or its donor.
        Refused: A condition isn't met, or new values aren't finite.
        ProvenanceError: A step's index map isn't one-to-one.
        IntegrityError: The model or a tracked donor has an unrecorded change.
    """
    if source is None and thin:
        raise UsageError("only a new directory can be thin: name the model to start from, --from")
    if source is not None:
        require_empty_directory(Path(folder))
    plan = compile_recipe(folder, recipe, source, rev, message)
    return execute_plan(Path(folder), plan, thin=thin, dry_run=dry_run)


def execute_plan(directory: Path, plan: TransplantPlan, *, thin: bool, dry_run: bool) -> Transplant:
    comparison = _evaluate_criteria(plan) if plan.criteria else None
    record = None if dry_run else _commit_plan(directory, plan, comparison, thin)
    names = list(plan.touched if plan.in_place else plan.tensors)
    entries = list(_predict_entries(plan, names) if dry_run else _read_entries(plan, names, record))
    entries += [Entry(name, "removed", "") for name in plan.removed if plan.in_place]
    return Transplant(record, tuple(entries), plan.settings, comparison, dry_run)


@contextmanager
def reserve_temporary_model() -> Iterator[Path]:
    """A path for a tracked directory, which is deleted afterwards with its remembered head."""
    with TemporaryDirectory(prefix="weightledger-") as parent:
        directory = Path(parent).resolve() / "model"
        try:
            yield directory
        finally:
            forget_head(directory)


def _evaluate_criteria(plan: TransplantPlan) -> Comparison:
    """Measure the files that the plan gives, as a stock loader reads them."""
    with reserve_temporary_model() as candidate:
        with ledger.create(candidate, plan.message, thin=True) as change:
            plan.build(change)
        comparison = compare_checkpoints(plan.model, ledger.Donor(candidate), plan.prompts, hosts_only=True)
    return comparison.require(plan.criteria)


def _commit_plan(
    directory: Path, plan: TransplantPlan, comparison: Comparison | None, thin: bool
) -> ledger.Record | None:
    details = {}
    if comparison:
        criteria = [criterion.to_json() for criterion in plan.criteria]
        details = {"criteria": criteria, "figures": comparison.to_json()}
    if plan.in_place:
        transaction = ledger.open(directory).change(plan.message, kind=plan.kind, details=details, base=plan.base)
    else:
        transaction = ledger.create(directory, plan.message, details=details, thin=thin)
    with suppress(_EmptyChange):
        with transaction as change:
            (plan.stage if plan.in_place else plan.build)(change)
            if plan.in_place and not change.preview():
                raise _EmptyChange
            change.details.update(plan.details)  # Staging has hashed the inputs by now, as it read them.
            if comparison and plan.prompts:
                change.attach("prompts", json.dumps(plan.prompts).encode())
        return change.record
    return None


def _read_entries(plan: TransplantPlan, names: list[str], record: ledger.Record | None) -> Iterator[Entry]:
    """Each tensor's provenance as the ledger derived it, which may differ from the plan's."""
    changes = {change.name: change for change in record.tensors} if record else {}
    for name in names:
        change = changes.get(name)
        provenance = "already_equal" if change is None else "certified" if change.certificate else "measured"
        yield Entry(name, provenance, _format_expression(plan.tensors[name]), change.drift if change else None)


def _predict_entries(plan: TransplantPlan, names: list[str]) -> Iterator[Entry]:
    """Evaluate every tensor, so that whatever would refuse a commit refuses this, and discard the bytes."""
    current = ledger.open(plan.model.folder).tensors(plan.base) if plan.in_place else {}
    hash_leaves(plan.tensors[name] for name in names if plan.tensors[name].is_certifiable)
    digests = {}
    if computed := {name: plan.tensors[name] for name in names if not plan.tensors[name].is_certifiable}:
        with closing(evaluate_tensors(computed, plan.backend)) as results:
            digests = {name: compute_sha256(ledger.view_bytes(values)) for name, values in results}
    for name in names:
        expression = plan.tensors[name]
        if isinstance(expression, Stored):
            digest = expression.source.tensor.sha256
        elif expression.is_certifiable:
            digest = ledger.Assembly(*plan.build_certificate(expression, plan.in_place)).compute_digest()
        else:
            digest = digests[name]
        is_equal = name in current and current[name].value == (expression.dtype, expression.shape, digest)
        provenance = "already_equal" if is_equal else "certified" if expression.is_certifiable else "measured"
        yield Entry(name, provenance, _format_expression(expression))


def _format_expression(expression: Expression) -> str:
    if isinstance(expression, Stored):
        donor_name, _, digest = expression.donor.origin.rpartition("@")
        return f"{expression.name} of {donor_name}@{digest[:12]}" if donor_name else f"{expression.name} of {digest}"
    if isinstance(expression, Sliced):
        parts = expression.index_maps.items()
        return " and ".join(f"{len(take):,} slices of {_format_expression(part)}" for part, (take, _) in parts)
    assert isinstance(expression, Computed)
    operands = ", ".join(map(_format_expression, expression.inputs))
    return f"{expression.operation.name}({operands})" if operands else expression.operation.name
