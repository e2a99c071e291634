"""The step that removes routed experts, with their rows of the router."""

__lazy_modules__ = [
    "surgery.architectures.routing",
    "surgery.data.expert_tables",
    "surgery.transplant.config_updates",
]

from collections import defaultdict
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from ledger import SealError, UsageError
from surgery.architectures.routing import find_expert_axes, get_routing_limits
from surgery.data.expert_tables import read_experts, read_measured_state
from surgery.errors import Unsupported
from surgery.transplant.config_updates import get_adapter, set_expert_count
from surgery.transplant.draft import Draft
from surgery.transplant.expressions import join_slices, split_slices
from surgery.transplant.selectors import Indices, parse_indices
from surgery.transplant.steps.base import Step, StepContext, resolve_recipe_path


class DropExperts(Step, tag="drop_experts", frozen=True):
    experts: Indices | dict[str, Indices] | None = None
    """The same indices in every layer with experts, or the indices by layer."""
    table: str | None = None
    """With `count` or `fraction`, every expert's saliency. Without them, the experts to drop."""
    count: Annotated[int, Meta(ge=1)] | None = None
    fraction: Annotated[float, Meta(gt=0, lt=1)] | None = None

    def apply(self, context: StepContext) -> None:
        draft = context.draft
        adapter = get_adapter(draft)
        counts = {layer.index: adapter.get_experts(layer.index).count for layer in adapter.layers if layer.experts}
        if len(set(counts.values())) != 1:
            problem = "layers with different numbers of experts" if counts else "no routed experts"
            raise Unsupported(f"{adapter.architecture} has {problem}")
        expert_count, limits = max(counts.values()), get_routing_limits(adapter.config)
        dropped = self._select_experts(context, list(counts), expert_count, limits.group_count)
        kept = {layer: sorted(set(range(expert_count)) - dropped[layer]) for layer in counts}
        kept_count = len(next(iter(kept.values())))
        for layer, experts in kept.items():
            if len(experts) != kept_count:
                raise UsageError(
                    f"layer {min(kept)} would have {kept_count:,} experts and layer {layer} {len(experts):,}, but "
                    "config.json has one count for all. Drop as many in every layer"
                )
            limits.require_routable(layer, experts, expert_count)
        set_expert_count(draft, expert_count, kept_count)
        axes = find_expert_axes(adapter, get_adapter(draft), draft.tensors)
        for layer, experts in kept.items():
            for names, axis in axes[layer]:
                _keep_experts(draft, names, axis, experts, expert_count)

    def _select_experts(
        self, context: StepContext, layers: list[int], expert_count: int, group_count: int
    ) -> dict[int, set[int]]:
        """The experts to drop from each of `layers`."""
        is_ranked = self.count is not None or self.fraction is not None
        if (self.experts is None) == (self.table is None) or (is_ranked and self.table is None):
            raise UsageError("give either `experts`, or `table` and optionally `count` or `fraction`")
        dropped: dict[int, set[int]] = defaultdict(set)
        if self.table is None:
            by_layer = self.experts if isinstance(self.experts, dict) else {",".join(map(str, layers)): self.experts}
            for selection, experts in by_layer.items():
                for layer in parse_indices(selection, context.draft.depth, "layer"):
                    dropped[layer].update(parse_indices(experts, expert_count, "routed expert"))
        elif is_ranked:
            path, record = resolve_recipe_path(context.root, self.table), context.draft.donor.record
            if record and (state := read_measured_state(path)) and state != record.state:
                raise SealError(
                    f"{path.name} was measured on the state {state[:12]}, and this is {record.state[:12]}: "
                    "run `scanner experts` again"
                )
            saliencies = _read_saliencies(path, layers, expert_count)
            group_size, count = expert_count // group_count, self._get_count(expert_count, group_count)
            for layer in layers:
                for start in range(0, expert_count, group_size):
                    ranked = sorted(range(start, start + group_size), key=saliencies[layer].__getitem__)
                    dropped[layer].update(ranked[: count // group_count])
        else:
            for row in read_experts(resolve_recipe_path(context.root, self.table)):
                dropped[row.layer].update(parse_indices(row.expert, expert_count, "routed expert"))
            if all(len(dropped[layer]) == expert_count for layer in layers):
                raise UsageError(f"{self.table} lists every expert: give `count` or `fraction` to drop by saliency")
        if unknown := dropped.keys() - set(layers):
            raise UsageError(f"layer {min(unknown)} has no routed experts")
        if not any(dropped.values()):
            raise UsageError("no expert is listed")
        return dropped

    def _get_count(self, expert_count: int, group_count: int) -> int:
        if self.count is not None and self.fraction is not None:
            raise UsageError("give either `count` or `fraction`")
        if self.fraction is not None:
            count = int(self.fraction * expert_count / group_count + 1e-9) * group_count
            if not count:
                raise UsageError(f"`fraction` is {self.fraction}, which is less than {group_count} of {expert_count}")
            return count
        assert self.count is not None
        if self.count % group_count:
            raise UsageError(f"`count` is {self.count}, and must be a multiple of the router's {group_count} groups")
        return self.count


def _read_saliencies(path: Path, layers: list[int], expert_count: int) -> dict[int, dict[int, float]]:
    saliencies: dict[int, dict[int, float]] = {layer: {} for layer in layers}
    for layer, expert, saliency in read_experts(path):
        if layer not in saliencies or expert >= expert_count:
            raise UsageError(f"{path.name} describes another model: this has no expert {expert} in layer {layer}")
        if saliency is None or expert in saliencies[layer]:
            raise UsageError(f"{path.name} must give expert {expert} of layer {layer} exactly one `saliency`")
        saliencies[layer][expert] = saliency
    for layer, values in saliencies.items():
        if missing := set(range(expert_count)) - values.keys():
            raise UsageError(f"{path.name} has no row for expert {min(missing)} of layer {layer}")
    return saliencies


def _keep_experts(draft: Draft, names: list[str], axis: int | None, kept: list[int], expert_count: int) -> None:
    """`names` has a tensor for each expert if `axis` is None, or else the one tensor with a slice for each."""
    if axis is None:
        draft.tensors.update(zip(names, [draft.tensors[names[expert]] for expert in kept], strict=False))
        for name in names[len(kept) :]:
            del draft.tensors[name]
    else:
        slices = split_slices(draft.tensors[names[0]], axis)
        # LongCat's router has further rows, for experts without weights.
        draft.tensors[names[0]] = join_slices([slices[expert] for expert in kept] + slices[expert_count:], axis)
