"""A draft's FFNs and routed experts as lists of neuron slices, whichever way the checkpoint stores them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ledger import Array, ProvenanceError
from surgery.architectures.neuron_layouts import ExpertSlices
from surgery.models.neurons import StoredFfn
from surgery.transplant.config_updates import get_adapter
from surgery.transplant.draft import Draft
from surgery.transplant.evaluation import evaluate_expression
from surgery.transplant.expressions import Computed, Expression, Slice, join_slices, split_slices
from surgery.transplant.gathering import GATHER

type Groups = list[list[Slice]]
"""Lists of one slice for each neuron. A fused tensor has two: the gate's, and the up-projection's."""


class NeuronAxis(NamedTuple):
    """The axis of a stored tensor along which one FFN's neurons lie."""

    name: str
    expression: Expression
    axis: int
    stack_index: int | None = None
    """The FFN's index on the first axis, if the tensor stacks experts."""
    is_interleaved: bool = False

    def split_groups(self, width: int, expression: Expression | None = None) -> Groups:
        slices = split_slices(expression or self.expression, self.axis)
        if self.is_interleaved:
            return [slices[0::2], slices[1::2]]
        return [slices[start : start + width] for start in range(0, len(slices), width)]

    def join_groups(self, groups: Groups) -> list[Slice]:
        return [item for run in (zip(*groups, strict=True) if self.is_interleaved else groups) for item in run]


@dataclass(frozen=True)
class FfnSnapshot:
    """A dense FFN, a shared expert or one routed `expert`, as it was when `snapshot_layer` was called."""

    layer: int
    expert: int | None
    width: int
    parts: list[NeuronAxis]
    compute_identities: Callable[[], Array]

    def __str__(self) -> str:
        return f"layer {self.layer}" if self.expert is None else f"expert {self.expert} of layer {self.layer}"

    def describe_neurons(self) -> list[tuple[Any, ...]]:
        """Equal for two FFNs whose neurons are interchangeable: each part's shape, with groups on the neuron axis."""
        return [
            (part.axis, part.is_interleaved, shape[: part.axis], shape[part.axis] // self.width, shape[part.axis + 1 :])
            for part in self.parts
            for shape in [part.expression.shape]
        ]


def snapshot_layer(draft: Draft, layer: int) -> dict[int | None, FfnSnapshot]:
    """The layer's FFNs, by expert. The key of the dense FFN, or of the shared expert, is None."""
    adapter, snapshots = get_adapter(draft), []
    arrays: dict[str, Array] = {}

    def read(part: NeuronAxis) -> Array:
        if part.name not in arrays:
            arrays[part.name] = evaluate_expression(part.expression, part.name)
        return arrays[part.name]

    if adapter.layers[layer].ffn:
        snapshots.append(_snapshot_dense(draft, layer, read))
    if experts := adapter.layers[layer].experts:
        stored_experts = enumerate(adapter.get_stored_experts(layer, draft.tensors))
        snapshots += [_snapshot_expert(draft, layer, *item, experts.width, read) for item in stored_experts]
    return {snapshot.expert: snapshot for snapshot in snapshots}


def _snapshot_dense(draft: Draft, layer: int, read: Callable[[NeuronAxis], Array]) -> FfnSnapshot:
    adapter = get_adapter(draft)
    layout = adapter.get_neuron_layout(layer, draft.tensors)
    parts = {name: NeuronAxis(name, draft.tensors[name], int(by_column)) for name, by_column in layout.parts}
    vectors = (
        adapter.get_stored_name(name, draft.tensors)
        for name in adapter.get_ffn(layer).list_neuron_vectors(adapter.model)
    )
    parts |= {name: NeuronAxis(name, draft.tensors[name], 0) for name in vectors}
    return FfnSnapshot(
        layer,
        None,
        layout.width,
        list(parts.values()),
        lambda: StoredFfn.from_layout(layout).compute_identities(lambda name: read(parts[name])),
    )


def _snapshot_expert(
    draft: Draft, layer: int, expert: int, slices: ExpertSlices, width: int, read: Callable[[NeuronAxis], Array]
) -> FfnSnapshot:
    parts = {}
    roles = {role: part for role, part in slices._replace(down_bias=None)._asdict().items() if part}
    for role, part in roles.items():
        axis = (part.expert is not None) + (part.transposed != (role == "down"))
        parts[part.name] = NeuronAxis(part.name, draft.tensors[part.name], axis, part.expert, part.rows.step == 2)
    return FfnSnapshot(
        layer,
        expert,
        width,
        list(parts.values()),
        lambda: StoredFfn.from_expert(slices, width).compute_identities(lambda name: read(parts[name])),
    )


class NeuronWriter:
    """Collects new neuron slices, so that each tensor that stacks experts is rebuilt once."""

    def __init__(self) -> None:
        self._slices: dict[str, dict[int | None, list[Slice]]] = defaultdict(dict)
        self._parts: dict[str, NeuronAxis] = {}

    def set_groups(self, part: NeuronAxis, groups: Groups) -> None:
        self._parts[part.name] = part
        self._slices[part.name][part.stack_index] = part.join_groups(groups)

    def keep_neurons(self, ffn: FfnSnapshot, neurons: Sequence[int], names: Sequence[str] | None = None) -> None:
        """Keep `neurons`, in that order, in the tensors `names`, or by default in all."""
        for part in ffn.parts:
            if names is None or part.name in names:
                self.set_groups(part, [[group[n] for n in neurons] for group in part.split_groups(ffn.width)])

    def write(self, draft: Draft) -> None:
        for name, by_expert in self._slices.items():
            part = self._parts[name]
            current = split_slices(part.expression, part.axis)
            indices = [None] if part.stack_index is None else range(part.expression.shape[0])
            maps = [by_expert.get(index, current) for index in indices]
            is_uniform = all(slices == maps[0] for slices in maps)
            draft.tensors[name] = join_slices(maps[0], part.axis) if is_uniform else _gather_slices(maps, part.axis)


def _gather_slices(maps: list[list[Slice]], axis: int) -> Expression:
    """A certificate has one map for a whole tensor, so a stack whose experts need different maps is computed."""
    if any(len(set(slices)) != len(slices) for slices in maps):
        raise ProvenanceError("the map isn't one-to-one: it uses a neuron twice in one expert")
    operands = tuple(dict.fromkeys(operand for slices in maps for operand, _ in slices))
    offsets = dict(zip(operands, np.cumsum([0, *(item.shape[axis] for item in operands)]).tolist(), strict=False))
    take = [[offsets[operand] + index for operand, index in slices] for slices in maps]
    shape = (*operands[0].shape[:axis], len(take[0]), *operands[0].shape[axis + 1 :])
    return Computed(operands[0].dtype, shape, GATHER, {"axis": axis, "take": take}, operands)
