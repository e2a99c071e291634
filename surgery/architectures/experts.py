"""The routed experts of a layer, and hooks on each expert's activations.

transformers stacks a layer's experts in 3-D parameters and runs them in one call, so there is no module to hook for an
expert. While a hook is registered, the module runs its experts one at a time instead.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from surgery.architectures.neuron_layouts import ExpertSlices, TensorSlice


class Route(NamedTuple):
    """The tokens that one call sends to one expert."""

    expert: int
    token_indices: Tensor
    """[n], ascending: indices into the layer's input flattened to [batch * length, hidden]. Padding is routed too."""
    weights: Tensor
    """[n]: the routing weight of each token."""


type KeysHook = Callable[[Route, Tensor], Tensor | None]
type OutputHook = Callable[[Route, Tensor, Tensor], Tensor | None]


@dataclass(frozen=True)
class RoutedExperts:
    """Experts in the layout of transformers' experts interface: `gate_up_proj` or `up_proj`, and `down_proj`."""

    path: str
    module: Any
    router_path: str
    router: nn.Module

    @property
    def count(self) -> int:
        return len(self.module.down_proj)

    @property
    def width(self) -> int:
        """The number of neurons in each expert."""
        return int(self.module.down_proj.shape[1 if self.transposed else 2])

    @property
    def transposed(self) -> bool:
        """Whether the parameters are [experts, in, out]."""
        return bool(self.module.is_transposed)

    @property
    def _input_name(self) -> str:
        return "gate_up_proj" if hasattr(self.module, "gate_up_proj") else "up_proj"

    def bind(self, model: nn.Module) -> Self:
        """The same experts in another instance of the architecture."""
        return replace(self, module=model.get_submodule(self.path), router=model.get_submodule(self.router_path))

    def get_slices(self, expert: int) -> ExpertSlices:
        """An expert's slices of the parameters, by their names in memory."""
        gate_rows: slice | None
        if self._input_name == "up_proj":
            gate_rows, up_rows = None, slice(None)
        elif getattr(self.module, "is_concatenated", True):
            gate_rows, up_rows = slice(0, self.width), slice(self.width, 2 * self.width)
        else:
            gate_rows, up_rows = slice(0, None, 2), slice(1, None, 2)
        parts = [(self._input_name, gate_rows), (self._input_name, up_rows), ("down_proj", slice(None))]
        slices = [rows and TensorSlice(f"{self.path}.{name}", expert, self.transposed, rows) for name, rows in parts]
        if getattr(self.module, "has_bias", False):
            slices += [part and part._replace(name=f"{part.name}_bias", transposed=False) for part in slices]
        return ExpertSlices(*slices)  # type: ignore[arg-type]

    def get_values(self, part: TensorSlice) -> Tensor:
        """A view of one of `get_slices`' slices, as [out, in] or [out]."""
        values: Tensor = part.select(getattr(self.module, part.name.removeprefix(f"{self.path}.")))
        return values

    def register_keys_hook(self, hook: KeysHook) -> RemovableHandle:
        """Call `hook(route, keys)` for each expert that gets tokens. A tensor that it returns replaces `keys`.

        `keys` is [n, width], the neurons' activations. The handle is a context manager, as torch's are.
        """
        return self._register_hook("keys", hook)

    def register_output_hook(self, hook: OutputHook) -> RemovableHandle:
        """Call `hook(route, keys, output)` for each expert that gets tokens. A returned tensor replaces `output`.

        `output` is [n, hidden], the result of the down-projection, before it is multiplied by `route.weights`.
        """
        return self._register_hook("output", hook)

    def _register_hook(self, stage: str, hook: Callable[..., Tensor | None]) -> RemovableHandle:
        forward = self.module.forward
        if not isinstance(forward, _HookedForward) or forward.experts.module is not self.module:
            forward = self.module.forward = _HookedForward(self)
        handle = RemovableHandle(forward.hooks)
        forward.hooks[handle.id] = stage, hook
        return handle

    def activate(self, projected: Tensor) -> Tensor:
        """The neurons' activations, from the output of the input projection."""
        activation = self.module._apply_gate if self._input_name == "gate_up_proj" else self.module.act_fn
        keys: Tensor = activation(projected)
        return keys

    def normalize_output(self, route: Route, output: Tensor) -> Tensor:
        """The down-projection's `output` after the norm that some families apply to each expert, if there is one."""
        if getattr(self.module, "has_post_expert_norm", False):
            output = self.module._apply_post_expert_norm(output, torch.full_like(route.token_indices, route.expert))
        return output

    def run(self, hooks: list[tuple[str, Any]], states: Tensor, *routing: Tensor) -> Tensor:
        """What the module's `forward` returns, in the dtype of `states`. `routing` is the top-k indices and weights."""
        result = torch.zeros_like(states, dtype=torch.promote_types(states.dtype, torch.float32))
        for route in _iter_routes(*routing, expert_count=self.count):
            output = self.normalize_output(route, self._run_expert(hooks, route, states[route.token_indices]))
            result.index_add_(0, route.token_indices, (output * route.weights[:, None]).to(result.dtype))
        return result.to(states.dtype)

    def _run_expert(self, hooks: list[tuple[str, Any]], route: Route, states: Tensor) -> Tensor:
        keys = self.activate(self._project(self._input_name, route.expert, states))
        for stage, hook in hooks:
            if stage == "keys" and (replacement := hook(route, keys)) is not None:
                keys = replacement
        output = self._project("down_proj", route.expert, keys)
        for stage, hook in hooks:
            if stage == "output" and (replacement := hook(route, keys, output)) is not None:
                output = replacement
        return output

    def _project(self, name: str, expert: int, inputs: Tensor) -> Tensor:
        weight, bias = getattr(self.module, name)[expert].to(inputs.dtype), getattr(self.module, f"{name}_bias", None)
        bias = None if bias is None else bias[expert].to(inputs.dtype)
        return functional.linear(inputs, weight.T if self.transposed else weight, bias)


class InputScaledExperts(RoutedExperts):
    """Llama 4's experts. Each gets every token multiplied by its routing weight, which is 0 unless it was selected.

    The weights are applied before the module is called, so `Route.weights` is 1.
    """

    @property
    def transposed(self) -> bool:
        return True

    def activate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=-1)
        keys: Tensor = self.module.act_fn(gate) * up
        return keys

    def run(self, hooks: list[tuple[str, Any]], states: Tensor, *routing: Tensor) -> Tensor:
        inputs = states.view(self.count, -1, states.shape[-1])
        result = torch.zeros_like(inputs)
        for expert in range(self.count):
            if len(token_indices := inputs[expert].any(-1).nonzero()[:, 0]):
                route = Route(expert, token_indices, states.new_ones(len(token_indices)))
                result[expert, token_indices] = self._run_expert(hooks, route, inputs[expert, token_indices])
        return result.flatten(0, 1)


class _HookedForward:
    """Replaces the `forward` of one experts module. Without hooks it calls the class's own."""

    def __init__(self, experts: RoutedExperts) -> None:
        self.experts = experts
        self.hooks: OrderedDict[int, tuple[str, Any]] = OrderedDict()  # `RemovableHandle` needs a weak reference.

    def __call__(self, *args: Tensor) -> Any:
        module = self.experts.module
        return self.experts.run(list(self.hooks.values()), *args) if self.hooks else type(module).forward(module, *args)


def _iter_routes(indices: Tensor, weights: Tensor, *, expert_count: int) -> Iterator[Route]:
    """`indices` and `weights` are [tokens, k]. An index of `expert_count` or more selects no expert."""
    order = indices.flatten().argsort(stable=True)
    counts = torch.bincount(indices.flatten(), minlength=expert_count).tolist()
    groups = zip((order // indices.shape[-1]).split(counts), weights.flatten()[order].split(counts), strict=True)
    for expert, (token_indices, token_weights) in enumerate(groups):
        if expert < expert_count and counts[expert]:
            yield Route(expert, token_indices, token_weights)


def find_experts(layer_path: str, block: nn.Module) -> RoutedExperts | None:
    """The layer's stack of experts. Its router is the sibling whose matrix has the closest number of rows."""
    for path, module in block.named_modules(prefix=layer_path):
        stacks = {name: value for name, value in module.named_parameters(recurse=False) if value.ndim == 3}
        if "down_proj" not in stacks or not stacks.keys() & {"gate_up_proj", "up_proj"}:
            continue
        parent_path, count = path.rpartition(".")[0], len(stacks["down_proj"])
        parent = block.get_submodule(parent_path[len(layer_path) + 1 :])
        candidates = [
            (len(value), sum(tensor.numel() for tensor in child.parameters()), name)
            for name, child in parent.named_children()
            for value in child.parameters()
            if child is not module and value.ndim == 2 and len(value) >= count
        ]
        if candidates:
            name = min(candidates)[2]
            experts_class = RoutedExperts if hasattr(module, "is_transposed") else InputScaledExperts
            return experts_class(path, module, f"{parent_path}.{name}", parent.get_submodule(name))
    return None
