"""Writes the difference between two revisions as a PEFT adapter."""

__lazy_modules__ = ["surgery.merging.adapters.model_layout", "surgery.models.graft_storage"]

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

import ledger
from ledger import Displayable, Json, Ledger, LowRank, Record, Refused, Revision, StrPath, UsageError, format_count
from surgery.errors import Unsupported, reject_peft_adapter
from surgery.merging.adapters.companions import MODEL_CONFIG_NAME
from surgery.merging.adapters.config import parse_json_object
from surgery.merging.adapters.decomposition import Factors, compress_factors, decompose_matrix, measure_error
from surgery.merging.adapters.model_layout import build_layout, iter_meta_models
from surgery.merging.adapters.parameter_reader import ParameterReader
from surgery.merging.adapters.updates import dequantize_factors
from surgery.merging.adapters.writing import AdapterWriter
from surgery.models.graft_storage import GRAFTS_PREFIX

_METHOD_LABELS = {"factors": "from stored factors", "svd": "by truncated SVD", "whole": "saved whole"}


@dataclass(frozen=True)
class ExtractedParameter:
    """How one changed parameter is expressed. `error` is the norm of what is missing, as a share of the change's."""

    method: Literal["factors", "svd", "whole"]
    rank: int | None = None
    error: float = 0.0


@dataclass(frozen=True)
class ExtractionResult(Displayable):
    """What `extract_adapter` wrote.

    Attributes:
        path: The adapter's directory.
        base: The number of the revision that the adapter applies to.
        rev: The number of the revision that it leads to.
        model_class: The class of transformers whose modules it names.
        rank: The adapter's `r`.
        error: The Frobenius norm of what the factors miss, as a share of the change in the factored parameters.
        parameters: Each changed parameter, by its name in memory.
        omitted: The other changes, which an adapter can't hold: files, config keys, and tensors that aren't loaded.
    """

    path: Path
    base: int
    rev: int
    model_class: str
    rank: int
    error: float
    parameters: dict[str, ExtractedParameter]
    omitted: list[str]

    def to_json(self) -> Json:
        fields = asdict(self) | {"path": str(self.path)}
        return {"from": fields.pop("base"), "to": fields.pop("rev")} | fields

    def format_lines(self) -> list[str]:
        methods = [parameter.method for parameter in self.parameters.values()]
        worst = max(self.parameters, key=lambda name: self.parameters[name].error)
        return [
            f"Wrote {self.path}: revision {self.base} to {self.rev} at rank {self.rank}, for {self.model_class}",
            ", ".join(
                f"{format_count(methods.count(method), 'parameter')} {label}"
                for method, label in _METHOD_LABELS.items()
                if method in methods
            ),
            f"Error: {self.error:.2%} of the change's norm; at most {self.parameters[worst].error:.2%}, in {worst}",
            *(f"Not in the adapter: {item}" for item in self.omitted),
        ]

    def __str__(self) -> str:
        return "\n".join(map(ledger.escape_text, self.format_lines()))


def extract_adapter(
    folder: StrPath, out: StrPath, base: Revision, rev: Revision = None, *, rank: int | None = None
) -> ExtractionResult:
    """Write the change from `base` to `rev` as a LoRA adapter that PEFT loads on `base`.

    Args:
        folder: The tracked directory.
        out: An absent or empty directory, outside `folder`.
        base: The old revision.
        rev: The new revision. By default the head.
        rank: The highest rank of any matrix. Required if the store has no factors for a changed matrix.

    Returns:
        How each changed parameter is expressed, with its error, and the changes that aren't parameters.

    Raises:
        UsageError: `out` isn't empty, `rank` is invalid or needed, or no parameter differs.
        Refused: A parameter was added, removed or resized, a graft changed, or a change isn't finite.
    """
    if rank is not None and (not isinstance(rank, Integral) or rank < 1):
        raise UsageError(f"rank must be a positive integer, got {rank!r}")
    repository = ledger.open(folder)
    output_directory = ledger.require_outside(repository.folder, out)
    ledger.require_empty_directory(output_directory)
    records = repository.record(base), repository.record(rev)
    model, old, new = _open_revisions(repository, records)
    changed = _list_changed_parameters(old, new)
    if not changed:
        raise UsageError(f"revisions {records[0].number} and {records[1].number} have the same parameters")

    writer = AdapterWriter(old.layout)
    factored = _add_saved_parameters(writer, model, changed, new)
    steps = {name: factors.updates for name, factors in repository.factors(*records).items()}
    stored = {name: _collect_stored_factors(name, old, new, steps) for name in factored}
    if rank is None and (dense := [name for name in factored if any(pair is None for pair in stored[name])]):
        raise UsageError(
            f"the store has no factors for {format_count(len(dense), 'changed parameter')}, such as {dense[0]}: "
            "give --rank for a truncated SVD"
        )
    parameters, sums = dict.fromkeys(changed, ExtractedParameter("whole")), np.zeros(2)
    with ledger.track_progress("Extracting", len(factored)) as advance:
        for name in factored:
            writer.factors[name], squares = _factorize_change(name, old, new, stored[name], rank)
            method: Any = "svd" if any(pair is None for pair in stored[name]) else "factors"
            found_rank = max(left.shape[1] for left, _ in writer.factors[name])
            parameters[name], sums = ExtractedParameter(method, found_rank, _compute_error(squares)), sums + squares
            advance(1)

    omitted = _list_omitted_changes(repository, records, old, new)
    mode = 0o666  # The adapter is as private as the weights that it comes from.
    for path in {tensor.file for tensor in repository.tensors().values()}:
        mode &= (repository.folder / path).stat().st_mode | 0o600
    with ledger.create_directory(output_directory) as directory:
        writer.write_directory(directory, _build_options(repository, records[0], model, changed, new), mode)
    numbers, model_class = (records[0].number, records[1].number), type(model).__name__
    return ExtractionResult(
        output_directory, *numbers, model_class, writer.rank, _compute_error(sums), parameters, omitted
    )


def _open_revisions(repository: Ledger, records: Sequence[Record]) -> tuple[Any, ParameterReader, ParameterReader]:
    """The old revision's model on the meta device, and a reader for each revision."""
    states = [repository.state(record) for record in records]
    reject_peft_adapter(repository.folder.name, states[0].files)
    if any(difference.file.startswith(f"{GRAFTS_PREFIX}/") for difference in states[0].differences(states[1])):
        raise Refused("a graft differs between these revisions, and an adapter can't hold a graft")
    models, readers = [], []
    for record in records:
        if (model := next(iter_meta_models(repository.read_file(MODEL_CONFIG_NAME, record)), None)) is None:
            raise Unsupported(f"transformers can't build a model from {MODEL_CONFIG_NAME} of revision {record.number}")
        tensors = repository.tensors(record)
        layout = build_layout(model, {name: tensor.shape for name, tensor in tensors.items()})
        models.append(model)
        readers.append(ParameterReader(repository, record, tensors, layout))
    return models[0], readers[0], readers[1]


def _list_changed_parameters(old: ParameterReader, new: ParameterReader) -> list[str]:
    if restructured := sorted(old.layout.parameters.keys() ^ new.layout.parameters.keys()):
        raise Refused(
            f"{format_count(len(restructured), 'parameter')} exist in only one of the revisions, such as "
            f"{restructured[0]}, and an adapter can't add or remove a parameter"
        )
    changed = [name for name in old.layout.parameters if old.get_identity(name) != new.get_identity(name)]
    for name in changed:
        if old.get_shape(name) != new.get_shape(name):
            shapes = f"{list(old.get_shape(name))} to {list(new.get_shape(name))}"
            raise Refused(f"{name} was resized from {shapes}, and PEFT loads no adapter that resizes its base")
    return changed


def _add_saved_parameters(writer: AdapterWriter, model: Any, changed: Sequence[str], new: ParameterReader) -> list[str]:
    """Add whole the changed parameters that LoRA can't target, and return the others."""
    layout, modules, biases = writer.layout, set(), []
    for name in changed:
        path, _, attribute = name.rpartition(".")
        weight = layout.parameters.get(f"{path}.weight")
        if attribute == "bias" and weight and weight.kind in ("linear", "conv1d"):
            biases.append(name)
        elif not _is_lora_target(model, writer, name):
            if not path:
                raise Refused(f"{name} changed, and PEFT can't adapt a parameter of the root module")
            modules.add(path)
    outermost = [path for path in sorted(modules) if not path.startswith(tuple(f"{other}." for other in modules))]
    prefixes = tuple(f"{path}." for path in outermost)
    writer.saved_modules = outermost
    for name in layout.parameters:
        if name.startswith(prefixes) or name in biases:
            writer.saved[name] = new.read_parameter(name)
    return [name for name in changed if name not in writer.saved]


def _is_lora_target(model: Any, writer: AdapterWriter, name: str) -> bool:
    parameter, (path, _, attribute) = writer.layout.parameters[name], name.rpartition(".")
    module, parent = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    # merge_and_unload would add the factors of both sides of a tie to the one tensor.
    if name in (writer.layout.tie or ()):
        return False
    # PEFT wraps the whole module, which hides its children's parameters. Buffers have no wrapper.
    parameter_names = dict(module.named_parameters())
    if attribute not in parameter_names or any("." in other for other in parameter_names):
        return False
    # State-space layers and MultiheadAttention read `out_proj.weight` themselves, which bypasses the factors.
    if path.endswith(".out_proj") and (hasattr(parent, "conv1d") or hasattr(parent, "in_proj_weight")):
        return False
    return len(parameter.shape) == 2 or (parameter.kind != "other" and parameter.shape[0] > 1)


def _collect_stored_factors(
    name: str, old: ParameterReader, new: ParameterReader, steps: Mapping[str, Sequence[LowRank]]
) -> list[Factors | None]:
    """For each expert, or the one matrix, the factors that the store has for the whole change, or else None."""
    shape, placements = new.get_shape(name), new.get_placements(name)
    expert_count = shape[0] if len(shape) == 3 else 1
    is_stack = len(shape) == 3 and placements[0].expert is None
    if placements != old.get_placements(name) or (is_stack and placements[0].name not in steps):
        return [None] * expert_count
    empty = np.zeros((shape[-2], 0)), np.zeros((shape[-1], 0))
    collected: list[Factors | None] = [empty] * expert_count
    if is_stack:
        for index in range(expert_count):
            matrices = (step.matrices[index] for step in steps[placements[0].name] if index in step.matrices)
            pairs = [pair[::-1] if placements[0].is_transposed else pair for pair in map(dequantize_factors, matrices)]
            lefts, rights = zip(empty, *pairs, strict=True)
            collected[index] = np.hstack(lefts), np.hstack(rights)
        return collected
    for placement in placements:
        index, is_changed = (
            placement.expert or 0,
            old.tensors[placement.name].value != new.tensors[placement.name].value,
        )
        if is_changed and (pair := collected[index]):
            parts = [pair]
            for left, right in map(dequantize_factors, steps.get(placement.name, ())):
                padding = placement.first_row, shape[-2] - placement.first_row - len(left)
                parts.append((np.pad(left, (padding, (0, 0))), right))
            lefts, rights = zip(*parts, strict=True)
            collected[index] = (np.hstack(lefts), np.hstack(rights)) if len(parts) > 1 else None
    return collected


def _factorize_change(
    name: str, old: ParameterReader, new: ParameterReader, stored: Sequence[Factors | None], rank: int | None
) -> tuple[list[Factors], ledger.Array]:
    """Each matrix's factors, and the sums of squares of the change and of its error."""
    factors, squares = [], np.zeros(2)
    for index, pair in enumerate(stored):
        if pair is not None and not pair[0].shape[1]:
            factors.append(pair)
            continue
        expert = index if len(new.get_shape(name)) == 3 else None
        with np.errstate(invalid="ignore"):
            change = np.subtract(new.read_matrix(name, expert), old.read_matrix(name, expert), dtype=np.float32)
        if not np.isfinite(change).all():
            raise Refused(f"the change in {name} has values that aren't finite")
        factors.append(decompose_matrix(change, rank or 0) if pair is None else compress_factors(*pair, rank))
        squares += measure_error(change, factors[-1])
    return factors, squares


def _compute_error(squares: ledger.Array) -> float:
    return math.sqrt(squares[1] / squares[0]) if squares[0] else 0.0


def _list_omitted_changes(
    repository: Ledger, records: Sequence[Record], old: ParameterReader, new: ParameterReader
) -> list[str]:
    omitted = []
    loaded = {tensor.file for reader in (old, new) for tensor in reader.tensors.values()}
    for path in dict.fromkeys(d.file for d in repository.state(records[0]).differences(repository.state(records[1]))):
        if path == MODEL_CONFIG_NAME:
            before, after = (parse_json_object(repository.read_file(path, record), path) for record in records)
            if keys := sorted(key for key in before | after if before.get(key) != after.get(key)):
                omitted.append(f"{path} ({', '.join(keys)})")
        elif path not in loaded and not ledger.is_index(path):
            omitted.append(path)
    unused_old, unused_new = (_get_unused_tensors(reader) for reader in (old, new))
    return omitted + sorted({f"{name}, which the model doesn't load" for name, _ in unused_old ^ unused_new})


def _get_unused_tensors(reader: ParameterReader) -> set[tuple[str, object]]:
    used = {placement.name for parameter in reader.layout.parameters.values() for placement in parameter.placements}
    return {(name, tensor.value) for name, tensor in reader.tensors.items() if name not in used}


def _build_options(
    repository: Ledger, base: Record, model: Any, changed: Collection[str], new: ParameterReader
) -> Json:
    """The keys of the adapter's config that describe its base."""
    first, tie = repository.record(0), new.layout.tie
    hub_id, _, commit = str(first.details.get("source", "") if first.state == base.state else "").partition("@")
    is_hub_model = bool(commit) and "/" in hub_id
    return {
        "base_model_name_or_path": hub_id if is_hub_model else None,
        "revision": commit if is_hub_model else None,
        "task_type": "CAUSAL_LM" if model.can_generate() and not model.config.is_encoder_decoder else None,
        "ensure_weight_tying": tie is not None and tie.embedding in changed,
    }
