"""Folds an adapter into a tracked model's stored tensors, as one record."""

import hashlib
import math
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import ledger
from ledger import Change, Displayable, Donor, Json, Record, StrPath, Tensor, format_count
from surgery.merging.adapters.config import CONFIG_NAME
from surgery.merging.adapters.planning import AdapterPlan, plan_updates
from surgery.merging.adapters.reading import WEIGHTS_NAME, open_adapter
from surgery.merging.adapters.updates import Rounding, build_factors, compute_values


@dataclass(frozen=True)
class AdapterMergeResult(Displayable):
    """What `merge_adapter` did.

    Attributes:
        record: The new record, or None after a dry run.
        adapter: The adapter's `origin`, and the SHA-256 of its `config` and `weights` files.
        scale: The multiplier of its change.
        rounding_loss: The Frobenius norm of the error from rounding to the stored dtypes, as a share of the update's.
        tensors: That share for each merged tensor, by stored name.
        files: The other files that were written or removed.
        notes: What else changed, in sentences.
    """

    record: Record | None
    adapter: Json
    scale: float
    rounding_loss: float
    tensors: dict[str, float]
    files: list[str]
    notes: list[str]

    def to_json(self) -> Json:
        return vars(self) | {"record": self.record and self.record.to_json()}

    def format_lines(self) -> list[str]:
        verb, scale = "Merged" if self.record else "Would merge", f" at scale {self.scale:g}" * (self.scale != 1)
        lines = [f"{verb} {self.adapter['origin']}{scale} into {format_count(len(self.tensors), 'tensor')}"]
        if self.tensors:
            worst = max(self.tensors, key=self.tensors.__getitem__)
            lines.append(
                f"Lost in rounding: {self.rounding_loss:.2%} of the update's norm; "
                f"at most {self.tensors[worst]:.2%}, in {worst}"
            )
        return [*lines, *self.notes, *ledger.format_commit_result(self.record, "Dry run: nothing was changed")]

    def __str__(self) -> str:
        return "\n".join(map(ledger.escape_text, self.format_lines()))


class _DryRunComplete(Exception):
    """Discards an open change."""


def merge_adapter(
    folder: StrPath,
    adapter: StrPath,
    *,
    scale: float = 1.0,
    untie: bool = False,
    message: str | None = None,
    dry_run: bool = False,
) -> AdapterMergeResult:
    """Merge a PEFT LoRA or DoRA adapter into a tracked model, without loading the model.

    Args:
        folder: The tracked directory.
        adapter: The adapter's directory or Hub id.
        scale: The multiplier of the adapter's change. 1 gives `merge_and_unload`.
        untie: If the adapter has LoRA factors for a tied embedding or output head, store the head as a tensor of its
            own, so that the model behaves as the unmerged adapter does.
        message: The record's public message.
        dry_run: Check and measure everything, and change nothing.

    Returns:
        The record, and how much of the update was lost in rounding.

    Raises:
        UsageError: The adapter can't be found, is malformed or pickled, or enables an option that isn't implemented.
        Refused: A tensor of the adapter doesn't fit the model, a result isn't finite, or a tensor to be changed has
            an unrecorded change.
    """
    repository = ledger.open(folder)
    head, model, donor = repository.head, Donor(repository.folder), open_adapter(adapter)
    plan, identity = plan_updates(model, donor, scale, untie=untie), _describe_adapter(donor)
    details = {"adapter": identity, "scale": float(scale), "untie": untie}
    message = message or f"Merge the adapter {donor.origin}"
    with suppress(_DryRunComplete), repository.change(message, kind="merge", details=details, base=head) as change:
        roundings = _stage_plan(change, plan, model, donor)
        rounding_loss = _compute_loss(Rounding(*map(math.fsum, zip((0, 0), *roundings.values(), strict=True))))
        derivations = _build_derivations(plan, repository.tensors(head), head, donor)
        change.details.update(rounding_loss=rounding_loss, made_with="transplant", made=derivations)
        if dry_run:
            raise _DryRunComplete
    losses = {name: _compute_loss(rounding) for name, rounding in roundings.items()}
    record = None if dry_run else change.record
    return AdapterMergeResult(record, identity, float(scale), rounding_loss, losses, sorted(plan.files), plan.notes)


def _describe_adapter(adapter: Donor) -> Json:
    with open(adapter.folder / WEIGHTS_NAME, "rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    config = ledger.compute_sha256(adapter.read_file(CONFIG_NAME))
    return {"origin": adapter.origin, "config": config, "weights": weights}


def _stage_plan(change: Change, plan: AdapterPlan, model: Donor, adapter: Donor) -> Mapping[str, Rounding]:
    updates = plan.updates
    operands = adapter.sources(name for update in updates.values() for name in update.inputs)
    factored = {name for name, update in updates.items() if update.is_low_rank and update.base == name}
    bases = model.sources(update.base for name, update in updates.items() if name not in factored)

    def stage_tensor(name: str) -> Rounding:
        update = updates[name]
        if name in factored:
            steps, squares = build_factors(update, operands.__getitem__)
            return Rounding(squares, sum(change.update(name, step) for step in steps))
        values, rounding = compute_values(update, bases[update.base], operands.__getitem__)
        change.put(name, values)
        return rounding

    roundings, results = {}, ledger.map_parallel(stage_tensor, list(updates))
    with ledger.track_progress("Merging", len(updates)) as advance, closing(results):
        for name, rounding in zip(updates, results, strict=True):
            roundings[name] = rounding
            advance(1)
    for path, data in plan.files.items():
        if data is None:
            change.remove_file(path)
        else:
            change.write_file(path, data)
    return roundings


def _build_derivations(plan: AdapterPlan, tensors: Mapping[str, Tensor], head: Record, adapter: Donor) -> Json:
    """Each result as an expression over its inputs, which `blame` names and `verify --deep` computes again."""

    def describe_leaf(tensor: Tensor, origin: str) -> Json:
        return {"origin": origin, "file": tensor.file, "name": tensor.name} | tensor.to_json()

    derivations = {}
    for name, update in plan.updates.items():
        inputs = [describe_leaf(tensors[update.base], "self") | {"revision": head.number}]
        inputs += [describe_leaf(adapter.source(key).tensor, adapter.origin) for key in update.inputs]
        result = {"dtype": update.dtype, "shape": list(update.shape)}
        derivations[name] = {"op": "adapter", "update": update.settings, "inputs": inputs} | result
    return derivations


def _compute_loss(rounding: Rounding) -> float:
    return math.sqrt(rounding.error / rounding.change) if rounding.change > 0 else 0.0
