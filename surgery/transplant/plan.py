"""A transplant as a value: the checked expressions and files of its result, with nothing written."""

__lazy_modules__ = ["surgery.transplant.evaluation"]

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import ledger
from ledger import (
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    Criterion,
    Json,
    LedgerError,
    Revision,
    StrPath,
    UsageError,
    find_configured_weights,
    format_count,
    is_index,
    require_outside,
)
from surgery.errors import reject_peft_adapter
from surgery.evaluation.comparison import parse_criteria, read_prompts
from surgery.merging.backends import CPU_BACKEND, Backend, select_backend
from surgery.merging.methods.registry import METHODS
from surgery.transplant.draft import Draft, Tensors
from surgery.transplant.evaluation import evaluate_tensors
from surgery.transplant.expressions import Computed, Expression, Sliced, Stored, hash_leaves
from surgery.transplant.recipe import DonorRevision, RecipeLike, read_recipe
from surgery.transplant.steps.base import StepContext, resolve_recipe_path

GRAFTS_PREFIX = "grafts/"


@dataclass(frozen=True, repr=False)
class TransplantPlan:
    """A checked transplant or merge, from `plan_transplant` or `plan_merge`.

    Attributes:
        model: The model that the plan starts from.
        in_place: Whether the plan changes that model, or builds a new directory.
        message, kind: For the record.
        description: The record's details, without those that need the tensors' digests.
        tensors: An expression for every tensor of the result.
        touched: The names of those that the plan sets.
        files: The contents of each other file that differs from the model's, or None for one that is removed.
        settings: The entries in which config.json differs.
        criteria, prompts: The conditions.
        backend: Where merges are computed.
    """

    model: ledger.Donor
    in_place: bool
    message: str
    kind: str
    description: Json
    tensors: Tensors
    touched: tuple[str, ...]
    files: dict[str, bytes | None]
    settings: Json
    criteria: tuple[Criterion, ...]
    prompts: tuple[str, ...] | None
    backend: Backend

    def __repr__(self) -> str:
        counts = f"{len(self.touched):,} of {format_count(len(self.tensors), 'tensor')} set"
        return f"<TransplantPlan {self.message!r}: {counts}, {len(self.removed):,} removed>"

    @property
    def base(self) -> ledger.Record | None:
        """The revision that this was planned on, for `Ledger.change`."""
        return self.model.record

    @property
    def removed(self) -> list[str]:
        return [name for name in self.model.tensor_specs if name not in self.tensors]

    @cached_property
    def details(self) -> Json:
        """For the record. `made` has the derivation of each tensor that can't be certified."""
        made = {name: self.tensors[name] for name in self.touched if not self.tensors[name].is_certifiable}
        hash_leaves(made.values())
        derivations = {name: self.serialize_expression(expression) for name, expression in made.items()}
        return self.description | {"made": derivations} | ({"made_with": "transplant"} if made else {})

    def hash_inputs(self) -> Self:
        """Pin the donors' tensors, so that staging refuses one that changes from now on."""
        hash_leaves(self.tensors[name] for name in self.touched)
        return self

    def list_input_digests(self) -> dict[str, list[str]]:
        """For each tensor that a step set, the digests of the stored tensors that it is made from."""
        return {name: [leaf.source.tensor.sha256 for leaf in self.tensors[name].iter_leaves()] for name in self.touched}

    def stage(self, change: ledger.Change) -> None:
        """Add the transplant to a change of the model that it was planned on. Its criteria aren't evaluated.

        Args:
            change: From `Ledger.change`, with `base=plan.base`.

        Raises:
            UsageError: The plan is for a new directory.
            IntegrityError: A donor changed after planning.
            Refused: New values aren't finite.
        """
        if not self.in_place:
            raise UsageError("this plan is for a new directory: use `build`")
        for name in self.removed:
            change.remove(name, self.model.tensor_specs[name].file)
        self._stage_tensors(change, self.touched, in_place=True)
        for path, data in self.files.items():
            if data is None:
                change.remove_file(path)
            else:
                change.write_file(path, data)

    def build(self, change: ledger.Change) -> None:
        """Add the whole result to the change that `ledger.create` yields. The exceptions are those of `stage`."""
        self._stage_tensors(change, list(self.tensors), in_place=False)
        # A graft is sealed to its host, and the result is another model.
        kept = (path for path in self.model.companions if not path.startswith(GRAFTS_PREFIX) and path not in self.files)
        for path, data in ({path: self.model.read_file(path) for path in kept} | self.files).items():
            if data is not None:
                change.write_file(path, data)
        files = self.model.files
        entry_path = find_configured_weights(files, self.model.read_file) or (
            WEIGHTS_NAME if WEIGHTS_NAME in files else WEIGHTS_INDEX_NAME
        )
        if entry_path in files and is_index(entry_path):
            weight_map = {name: self._select_file(name) for name in sorted(self.tensors)}
            size = sum(tensor.byte_count for tensor in self.tensors.values())
            change.write_file(entry_path, encode_json({"metadata": {"total_size": size}, "weight_map": weight_map}))

    def _select_file(self, name: str) -> str:
        specs = self.model.tensor_specs
        return (specs.get(name) or next(reversed(specs.values()))).file

    def _stage_tensors(self, change: ledger.Change, names: Sequence[str], in_place: bool) -> None:
        copied = {name: self.tensors[name] for name in names if self.tensors[name].is_certifiable}
        hash_leaves(copied.values())
        for name, expression in copied.items():
            change.assemble(name, *self.build_certificate(expression, in_place), self._select_file(name))
        if computed := {name: self.tensors[name] for name in names if name not in copied}:
            with closing(evaluate_tensors(computed, self.backend)) as results:
                for name, values in results:
                    change.put(name, values, self._select_file(name))

    def _find_own_revision(self, leaf: Stored) -> int | None:
        record = leaf.donor.record if leaf.donor.folder == self.model.folder else None
        return record.number if record else None

    def serialize_expression(self, expression: Expression) -> Json:
        """A derivation, which `replay` evaluates."""
        if isinstance(expression, Stored):
            tensor, revision = expression.source.tensor, self._find_own_revision(expression) if self.in_place else None
            leaf = {"origin": expression.donor.origin, "file": tensor.file, "name": tensor.name} | tensor.to_json()
            return leaf if revision is None else leaf | {"revision": revision}
        if isinstance(expression, Sliced):
            fields = {"op": "slices", "axis": expression.axis, "maps": list(map(list, expression.index_maps.values()))}
        else:
            assert isinstance(expression, Computed)
            fields = {**expression.settings, "op": expression.operation.name}
        inputs = [self.serialize_expression(operand) for operand in expression.inputs]
        return fields | {"dtype": expression.dtype, "shape": list(expression.shape), "inputs": inputs}

    def build_certificate(self, expression: Expression, in_place: bool) -> tuple[list[ledger.Part], int | None]:
        """A certificate's parts and axis. With `in_place`, the origin of this model's tensors is their revision."""

        def get_source(leaf: Expression) -> ledger.Source:
            assert isinstance(leaf, Stored)
            revision = self._find_own_revision(leaf) if in_place else None
            return leaf.source if revision is None else replace(leaf.source, origin=revision)

        if not isinstance(expression, Sliced):
            return [ledger.Part(get_source(expression))], None
        index_maps = expression.index_maps
        parts = [
            ledger.Part(get_source(leaf), take, put if len(index_maps) > 1 else None)
            for leaf, (take, put) in index_maps.items()
        ]
        return parts, expression.axis


def plan_transplant(
    folder: StrPath,
    recipe: RecipeLike,
    *,
    source: StrPath | None = None,
    rev: Revision = None,
    message: str | None = None,
) -> TransplantPlan:
    """Apply a recipe's steps to a draft of a model, and check them. Nothing is written, and no condition is evaluated.

    Args:
        folder: The tracked directory to change, or with `source` the directory to create.
        recipe: The path of a TOML file, or the same data as a dictionary.
        source: A directory or Hub id that a new `folder` starts from.
        rev: The revision of `source`. By default its head.
        message: The record's message, which is public. By default the recipe's.

    Returns:
        The plan.

    Raises:
        UsageError: The recipe is invalid, or a step doesn't fit the model or its donor.
        ProvenanceError: A step's index map isn't one-to-one.
        IntegrityError: A tracked donor has an unrecorded change.
    """
    return compile_recipe(folder, recipe, source, rev, message).hash_inputs()


def compile_recipe(
    folder: StrPath, recipe: RecipeLike, source: StrPath | None, rev: Revision, message: str | None
) -> TransplantPlan:
    """`plan_transplant` without the hashing, which a plan that is executed at once does as it reads the tensors."""
    parsed, root = read_recipe(recipe)
    criteria = parse_criteria(parsed.require)
    prompts = parsed.prompts
    if isinstance(prompts, str):
        prompts = read_prompts(resolve_recipe_path(root, prompts))
    if source is None:
        if rev is not None:
            raise UsageError("a transplant in place starts from the head: a revision goes with a source, --from")
        if not parsed.steps:
            raise UsageError("the recipe has no `steps`")
        if not Path(folder).exists():
            raise UsageError(f"there is no directory {folder}. To create it, name the model to start from: --from")
        ledger.open(folder).recover()
    draft = Draft(ledger.Donor(Path(folder) if source is None else source, rev))
    if source is not None and draft.donor.record:
        require_outside(draft.donor.folder, folder)
    reject_peft_adapter(draft.name, draft.donor.files)
    has_graft = any(path.startswith(GRAFTS_PREFIX) for path in draft.donor.files)
    if source is None and has_graft and any(step.changes_stack for step in parsed.steps):
        raise UsageError(
            f"{draft.name} has a graft, which wouldn't follow its layers: roll it back, or build a copy with --from"
        )
    initial_tensors, origins = draft.export_tensors(), {}

    @cache
    def get_donor(name: str | None) -> Draft:
        if name is None:
            return draft
        if name not in parsed.donors:
            raise UsageError(f"there is no donor {name!r}: [donors] has {', '.join(parsed.donors) or 'none'}")
        donor = _open_donor(parsed.donors[name], root, draft.donor)
        if source is not None and donor.record:
            require_outside(donor.folder, folder)
        origins[name] = donor.origin
        return Draft(donor)

    for number, step in enumerate(parsed.steps, 1):
        try:
            step.apply(StepContext(draft, get_donor, root))
        except LedgerError as error:
            raise type(error)(f"step {number} ({step.op}): {error}") from None
    tensors = draft.export_tensors()
    touched = tuple(name for name, expression in tensors.items() if expression is not initial_tensors.get(name))
    steps = [step.to_json() for step in parsed.steps]
    settings = diff_settings(draft.read_stored_config(), draft.config)
    ops = ", ".join(dict.fromkeys(step.op.replace("_", " ") for step in parsed.steps))
    default_message = f"Transplant: {ops}" if source is None else f"Assemble from {draft.name}"
    return TransplantPlan(
        model=draft.donor,
        in_place=source is None,
        message=message or parsed.message or default_message,
        kind="transplant",
        description={"base": draft.donor.origin, "donors": origins, "steps": steps},
        tensors=tensors,
        touched=touched,
        files={"config.json": encode_json(draft.config)} if settings else {},
        settings=settings,
        criteria=criteria,
        prompts=None if prompts is None else tuple(prompts),
        backend=select_backend() if any(step.op in METHODS for step in parsed.steps) else CPU_BACKEND,
    )


def _open_donor(reference: str | DonorRevision, root: Path, model: ledger.Donor) -> ledger.Donor:
    location, rev = (reference, None) if isinstance(reference, str) else (reference.model, reference.rev)
    if location is None:
        return model if rev is None else ledger.Donor(model.folder, rev)
    path = resolve_recipe_path(root, location)
    if not path.exists() and (Path(location).exists() or location.startswith((".", "~", "/"))):
        raise UsageError(f"there is no directory {path}: a recipe's paths are relative to the recipe's directory")
    return ledger.Donor(path if path.exists() else location, rev)


def diff_settings(before: Json, after: Json) -> Json:
    """The entries of the config `after` that `before` lacks, or has with another value."""
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def encode_json(fields: object) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()
