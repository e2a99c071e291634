"""What depends on the number of routed experts: the router's limits, and the tensors that are indexed by expert."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ledger import UsageError
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.stored_names import StoredSource
from surgery.architectures.verification import verify_routing
from surgery.errors import Unsupported

_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class RoutingLimits(NamedTuple):
    top_k: int
    group_count: int
    """DeepSeek's router splits the experts into this many equal, contiguous groups, and selects groups first."""

    def require_routable(self, layer: int, kept: Sequence[int], expert_count: int) -> None:
        """Raise `UsageError` unless the router of `layer` can treat the `kept` experts as it did among all."""
        if len(kept) < self.top_k:
            raise UsageError(f"layer {layer} would have {len(kept)} experts, and routes each token to {self.top_k}")
        sizes = Counter(expert * self.group_count // expert_count for expert in kept)
        if len({sizes[group] for group in range(self.group_count)}) > 1:
            raise UsageError(
                f"the router of layer {layer} has {self.group_count} groups of {expert_count // self.group_count} "
                "consecutive experts: drop as many from each group"
            )


class ExpertAxis(NamedTuple):
    names: list[str]
    """The stored tensor with a slice for each expert, or if `axis` is None, each expert's own tensor."""
    axis: int | None


def get_routing_limits(text_config: Any) -> RoutingLimits:
    top_k = next((value for key in _TOP_K_KEYS if isinstance(value := getattr(text_config, key, None), int)), 1)
    return RoutingLimits(top_k, getattr(text_config, "n_group", None) or 1)


def find_expert_axes(
    adapter: ArchitectureAdapter, reduced: ArchitectureAdapter, tensors: Mapping[str, Any]
) -> dict[int, list[ExpertAxis]]:
    """By layer, the stored tensors that are indexed by expert: those whose shapes differ in `reduced`.

    Args:
        adapter: The model that `tensors` stores.
        reduced: The same model with fewer experts.
        tensors: Each stored tensor's `shape`.

    Raises:
        Unsupported: A router's choice depends on something else, or it fails with the experts of `reduced`.
    """
    sources, axes_by_layer, verified = adapter.get_stored_sources(tensors), {}, set()
    for layer, reduced_layer in zip(adapter.layers, reduced.layers, strict=True):
        if layer.experts is None:
            continue
        prefix = f"{layer.path}."
        state, reduced_state = layer.block.state_dict(prefix=prefix), reduced_layer.block.state_dict(prefix=prefix)
        axes = {
            name: axis
            for name, value in state.items()
            for axis, size in enumerate(value.shape)
            if size != reduced_state[name].shape[axis]
        }
        if (signature := tuple(name.removeprefix(prefix) for name in state)) not in verified:
            for candidate, problem in ((adapter, "isn't indexed by expert"), (reduced, "fails with so few experts")):
                if not verify_routing(candidate.model, candidate.layers, layer.index, axes):
                    raise Unsupported(f"the router {layer.experts.router_path} of {adapter.architecture} {problem}")
            verified.add(signature)
        axes_by_layer[layer.index] = [
            located
            for name, axis in axes.items()
            for located in _locate_axis(name, tuple(state[name].shape), axis, sources.get(name), tensors)
        ]
    return axes_by_layer


def _locate_axis(
    name: str, shape: tuple[int, ...], axis: int, source: StoredSource | None, tensors: Mapping[str, Any]
) -> list[ExpertAxis]:
    if source and len(source.names) == 1:
        stored_shape = tuple(tensors[source.names[0]].shape)
        candidates = [index for index, size in enumerate(stored_shape) if size == shape[axis]]
        # Conversions keep a stack of experts on the first axis, and may transpose a router's matrix.
        if stored_shape == shape if not source.operations else len(shape) == 3 and axis == 0 and 0 in candidates:
            return [ExpertAxis(source.names, axis)]
        if source.operations and len(candidates) == 1:
            return [ExpertAxis(source.names, candidates[0])]
    elif source and axis == 0 and all(len(group) == shape[0] for group in source.groups):
        return [ExpertAxis(group, None) for group in source.groups]
    raise Unsupported(f"can't locate each expert's part of {name} {list(shape)} in the checkpoint's tensors")
