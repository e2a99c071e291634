"""Steps that move feed-forward neurons, across all of an FFN's or an expert's matrices together."""

__lazy_modules__ = [
    "numpy",
    "surgery.data.neuron_lists",
    "surgery.transplant.config_updates",
    "surgery.transplant.ffn_snapshots",
]

from abc import abstractmethod
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import numpy as np
from msgspec import field

from ledger import ProvenanceError, UsageError
from surgery.data.neuron_lists import Neuron, read_neurons
from surgery.errors import Unsupported
from surgery.transplant.casts import match_dtype
from surgery.transplant.config_updates import get_adapter, set_ffn_widths
from surgery.transplant.draft import Draft
from surgery.transplant.expressions import Expression, Operation
from surgery.transplant.ffn_snapshots import FfnSnapshot, NeuronWriter, snapshot_layer
from surgery.transplant.gathering import GATHER
from surgery.transplant.selectors import Indices, Patterns, match_names, pair_layers, parse_indices, to_list
from surgery.transplant.steps.base import Seed, Step, StepContext, resolve_recipe_path

type Selection = dict[int, dict[int | None, list[int]]]
"""Neurons, by layer and by expert. None stands for the dense FFN or the shared expert."""


class _NeuronStep(Step, kw_only=True, frozen=True):
    layers: Indices | None = None
    experts: Indices | None = None
    """Routed experts' indices, "routed" for all of them, or "shared" for the FFN that every token uses."""
    operations: ClassVar[tuple[Operation, ...]] = (GATHER,)

    def select_ffns(self, draft: Draft) -> "dict[int, list[FfnSnapshot]]":
        """The FFNs that `layers` and `experts` select, by layer. A layer that has none is left out."""
        selected = {}
        for layer in dict.fromkeys(parse_indices(self.layers, draft.depth, "layer")):
            ffns = snapshot_layer(draft, layer)
            if experts := self._select_experts(list(ffns)):
                selected[layer] = [ffns[expert] for expert in experts]
        if not selected:
            missing = "feed-forward network in a known layout" if self.experts in (None, "shared") else "routed experts"
            scope = "" if self.layers is None else f" in layers {self.layers}"
            raise Unsupported(f"{get_adapter(draft).architecture} has no {missing}{scope}")
        return selected

    def _select_experts(self, available: list[int | None]) -> list[int | None]:
        if self.experts is None:
            return available
        if self.experts in ("shared", "routed"):
            return [expert for expert in available if (expert is None) == (self.experts == "shared")]
        count = sum(expert is not None for expert in available)
        return list(dict.fromkeys(parse_indices(self.experts, count, "routed expert"))) if count else []


class PermuteNeurons(_NeuronStep, tag="permute", frozen=True):
    order: Indices | None = None
    seed: Seed | None = None
    only: Patterns = "*"

    def apply(self, context: StepContext) -> None:
        if (self.order is None) == (self.seed is None):
            raise UsageError("give either `order` or `seed`")
        selected, writer = self.select_ffns(context.draft), NeuronWriter()
        for ffns in selected.values():
            names = list(dict.fromkeys(part.name for ffn in ffns for part in ffn.parts))
            if unmatched := [pattern for pattern in to_list(self.only) if not match_names(pattern, names)]:
                raise UsageError(f"{unmatched[0]} in `only` matches none of {', '.join(names[:6])}")
            names = match_names(self.only, names)
            for ffn in ffns:
                writer.keep_neurons(ffn, self._get_order(ffn), names)
        writer.write(context.draft)

    def _get_order(self, ffn: "FfnSnapshot") -> list[int]:
        if self.seed is None:
            order = parse_indices(self.order, ffn.width, "neuron")
        else:  # A layer's experts share the order, so that a tensor which stacks them has a certificate.
            order = np.random.Generator(np.random.PCG64([ffn.layer, self.seed])).permutation(ffn.width).tolist()
        if len(order) != ffn.width:
            raise UsageError(f"`order` lists {len(order):,} neurons, and {ffn} has {ffn.width:,}")
        return order


class _NeuronSelection(_NeuronStep, kw_only=True, frozen=True):
    neurons: Indices | None = None
    table: str | None = None

    def resolve_neurons(self, draft: Draft, root: Path) -> Selection:
        """The selected neurons of `draft`."""
        if (self.neurons is None) == (self.table is None):
            raise UsageError("give either `neurons` or `table`")
        ffns = [ffn for layer_ffns in self.select_ffns(draft).values() for ffn in layer_ffns]
        selected: Selection = defaultdict(dict)
        if self.table is None:
            for ffn in ffns:
                selected[ffn.layer][ffn.expert] = parse_indices(self.neurons, ffn.width, "neuron")
            return dict(selected)
        rows = _read_rows(draft, resolve_recipe_path(root, self.table))
        while ffns:  # A snapshot keeps the tensors that it has read, until it is released.
            ffn = ffns.pop(0)
            if ffn_rows := rows.get((ffn.layer, ffn.expert)):
                neurons = parse_indices([row.neuron for row in ffn_rows], ffn.width, "neuron")
                if any(row.identity for row in ffn_rows):
                    identities = ffn.compute_identities()
                    for row in ffn_rows:
                        row.require_identity(identities, draft.name)
                selected[ffn.layer][ffn.expert] = list(dict.fromkeys(neurons))
        if not selected:
            raise UsageError(f"{self.table} lists no neuron of these layers")
        return dict(selected)


def _read_rows(draft: Draft, path: Path) -> "dict[tuple[int, int | None], list[Neuron]]":
    """A table's rows by layer and expert, each of which `draft` must have."""
    rows, adapter = defaultdict(list), get_adapter(draft)
    for row in read_neurons(path):
        rows[row.layer, row.expert].append(row)
    for layer, expert in rows:
        if expert is not None:
            parse_indices(expert, adapter.get_experts(layer).count, "routed expert")
        elif adapter.get_layer(layer).ffn is None:
            raise UsageError(f"{path.name} lists a neuron of layer {layer} with no `expert`, and it has no dense FFN")
    return dict(rows)


class _ResizeFfn(_NeuronSelection, frozen=True):
    @abstractmethod
    def list_kept_neurons(self, selected: list[int] | None, width: int) -> list[int]:
        """The new contents of an FFN. `selected` is None for one in which the step selects nothing."""

    def apply(self, context: StepContext) -> None:
        draft, writer = context.draft, NeuronWriter()
        selected = self.resolve_neurons(draft, context.root)
        widths: dict[tuple[int, bool], int] = {}
        for ffn in (ffn for layer in range(draft.depth) for ffn in snapshot_layer(draft, layer).values()):
            kept = self.list_kept_neurons(selected.get(ffn.layer, {}).get(ffn.expert), ffn.width)
            if not kept:
                raise UsageError(f"{ffn} needs at least one neuron")
            if (width := widths.setdefault((ffn.layer, ffn.expert is not None), len(kept))) != len(kept):
                raise UsageError(
                    f"expert 0 would have {width:,} neurons and {ffn} {len(kept):,}, but a layer's experts have one "
                    "width. Select as many in every expert, or zero them with `surgery ablate`"
                )
            writer.keep_neurons(ffn, kept)
        writer.write(draft)
        set_ffn_widths(draft, widths)


class SelectNeurons(_ResizeFfn, tag="select_neurons", frozen=True):
    def list_kept_neurons(self, selected: list[int] | None, width: int) -> list[int]:
        return list(range(width)) if selected is None else selected


class DropNeurons(_ResizeFfn, tag="drop_neurons", frozen=True):
    def list_kept_neurons(self, selected: list[int] | None, width: int) -> list[int]:
        return sorted(set(range(width)) - set(selected or ()))


class ScatterNeurons(_NeuronSelection, tag="scatter", frozen=True):
    donor: str | None = field(name="from", default=None)
    cast: bool = False
    to: Indices | None = None
    at: Indices | None = None

    def apply(self, context: StepContext) -> None:
        draft, source, writer = context.draft, context.get_donor(self.donor), NeuronWriter()
        selected = self.resolve_neurons(source, context.root)
        # `to` pairs with `layers` as written, even where the table has no neuron of one of them.
        layers = list(selected) if self.layers is None else parse_indices(self.layers, source.depth, "layer")
        for source_layer, target_layer in pair_layers(layers, self.to, draft.depth):
            if source_layer not in selected:
                continue
            source_ffns, target_ffns = snapshot_layer(source, source_layer), snapshot_layer(draft, target_layer)
            converted: dict[str, Expression] = {}
            for expert, neurons in selected[source_layer].items():
                donated, target = source_ffns[expert], target_ffns.get(expert)
                if target is None:
                    raise UsageError(f"layer {target_layer} has no counterpart of {donated} of {source.name}")
                if target.describe_neurons() != donated.describe_neurons():
                    raise UsageError(f"the neurons of {source.name} have other matrices or another length than these")
                index_pairs = self._pair_indices(neurons, target.width)
                for part, source_part in zip(target.parts, donated.parts, strict=True):
                    if part.name not in converted:  # Stacked experts share one cast.
                        dtype = part.expression.dtype
                        converted[part.name] = match_dtype(part.name, source_part.expression, dtype, self.cast)
                    groups = part.split_groups(target.width)
                    source_groups = source_part.split_groups(donated.width, converted[part.name])
                    for group, source_group in zip(groups, source_groups, strict=True):
                        for neuron, index in index_pairs:
                            group[index] = source_group[neuron]
                    writer.set_groups(part, groups)
        writer.write(draft)

    def _pair_indices(self, neurons: list[int], width: int) -> list[tuple[int, int]]:
        """Each of `neurons` with its index in the target, which has `width` neurons."""
        indices = parse_indices([*neurons] if self.at is None else self.at, width, "neuron")
        if len(indices) != len(neurons):
            raise UsageError(f"`at` lists {len(indices):,} indices for {len(neurons):,} neurons")
        if len(set(indices)) != len(indices):
            raise ProvenanceError("the map isn't one-to-one: `at` lists an index twice")
        return list(zip(neurons, indices, strict=True))
