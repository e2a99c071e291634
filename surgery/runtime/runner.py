"""A second set of a model's modules over the same weights, which runs prefix trees and can start at any layer.

The runner uses the model's own classes, with their matrix products replaced. The user's model is never hooked or
changed. A tree runs as one row of nodes, through a replaced attention function. Where that doesn't give the model's
logits, as with a recurrence or a convolution, it runs as `PaddedPaths` through the model's own token mixing.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.components import Projection
from surgery.architectures.experts import InputScaledExperts
from surgery.errors import Unsupported, find_exhausted_resource
from surgery.runtime import devices, threads
from surgery.runtime.budget import MemoryBudget, get_packed_size
from surgery.runtime.experts import FrozenExperts, Keys
from surgery.runtime.modes import use_mode
from surgery.runtime.numerics.kernels import (
    FrozenLinear,
    Int8Linear,
    LowPrecisionHead,
    compute_mean_row,
    multiply_float32,
)
from surgery.runtime.numerics.recomputation import ActivationLimit
from surgery.runtime.numerics.upcast import view_as_float32
from surgery.runtime.partial_forward import StopForward
from surgery.runtime.sequences.attention import Attention, TreeAttention
from surgery.runtime.sequences.decoding import CacheDecoder
from surgery.runtime.sequences.padded_paths import PaddedPaths
from surgery.runtime.sequences.prefix_tree import BatchLayout, PrefixTree

FfnHook = Callable[[int, Keys, Tensor], Tensor]
"""(layer, keys [N, width], values [N, hidden]) -> the values to use as that down-projection's output.

In a layer whose only FFNs are routed experts, the keys are `RoutedKeys` and the values are the experts' weighted sum.
"""

_ATTENTION_IMPLEMENTATION = "weightledger"
_VERIFICATION_ROWS = [(5, 9, 14, 20, 27), (5, 9, *range(15, 29))]
# Relative to the standard deviation of the logits.
_VERIFICATION_TOLERANCE = 2e-3
# Bounds the memory of `PaddedPaths`.
_MAX_CELLS_PER_NODE = 3


@dataclass
class ForwardPass:
    """The arguments of one pass over N tokens, and the activations that it captures."""

    tokens: Tensor  # [N]
    positions: Tensor  # [N]
    attention: Attention
    start: tuple[int, Tensor] | None = None
    """The layer to begin at, and its input [N, hidden]."""
    stop: int | None = None
    """End after this layer's `ffn_hook`, or without a hook at its input."""
    ffn_hook: FfnHook | None = None
    capture_layers: tuple[int, ...] = ()
    """The layers whose inputs the pass stores in `layer_inputs`."""
    head: FrozenLinear | None = None
    """Replaces the output layer: see `ModelRunner.restrict_head`."""
    layer_inputs: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def from_tree(cls, attention: TreeAttention, **options: Any) -> "ForwardPass":
        return cls(attention.layout.tokens, attention.layout.positions, attention, **options)


class Capabilities(NamedTuple):
    uses_tree_attention: bool = True
    """Otherwise a pass runs as `PaddedPaths`, and its `attention` must be a `TreeAttention`."""
    can_skip_layers: bool = True
    """False for a model whose layers depend on more than their input, such as one that shares attention keys between
    layers. A pass then ignores `start` and runs every layer."""
    has_usable_cache: bool = False
    """Whether `CacheDecoder` gives the model's logits. It is tested only without tree attention."""


_PLAIN_TRANSFORMER = Capabilities()


class _ActivePass(NamedTuple):
    forward_pass: ForwardPass
    paths: PaddedPaths | None
    logit_indices: Tensor
    activation_limit: ActivationLimit | None


# A context variable, since several threads run passes through one runner. It is None in `run_with_cache`.
_current_pass: ContextVar[_ActivePass | None] = ContextVar("current_pass", default=None)


class ModelRunner:
    """Runs `adapter.model` with its products computed by `linear_class` in `dtype`. The residual stream is float32.

    Attributes:
        capabilities: How this model can be run. `verify` sets it.
    """

    def __init__(
        self,
        adapter: ArchitectureAdapter,
        dtype: torch.dtype,
        linear_class: type[FrozenLinear] = FrozenLinear,
        *,
        capabilities: Capabilities = _PLAIN_TRANSFORMER,
    ) -> None:
        self.adapter, self.dtype, self._linear_class = adapter, dtype, linear_class
        self.device: torch.device = adapter.model.device
        self._overrides: dict[int, list[FrozenLinear]] = {}
        self._experts: dict[int, FrozenExperts] = {}
        self._extra_outputs: dict[int, tuple[None, ...]] = {}
        source = adapter.model
        shared = (*source.parameters(), *source.buffers(), *devices.get_dispatch_hooks(source))
        self._model = copy.deepcopy(source, {id(value): value for value in shared}).eval()
        devices.route_output_to_primary_device(self._model)
        self._set_capabilities(capabilities)
        self._is_exact = dtype == torch.float32 and linear_class is FrozenLinear
        item_size = 1 if issubclass(linear_class, Int8Linear) else dtype.itemsize
        self._pack = not self._is_exact and bool(get_packed_size(source, item_size))
        self.budget = MemoryBudget.for_model(adapter)
        self._replace_modules()
        self._head = self._model.get_output_embeddings()
        self._head.forward = self._run_head
        for layer in adapter.layers:
            block = self._model.get_submodule(layer.path)
            block.forward = partial(self._run_block, layer.index, block.forward)
            if layer.ffn:
                down = self._model.get_submodule(adapter.get_ffn(layer.index).down.path)
                down.forward = partial(self._run_down_projection, layer.index, down)
            for module in block.modules():
                module.attend = partial(self._run_attention, layer.index)

    @property
    def can_skip_layers(self) -> bool:
        return self.capabilities.can_skip_layers

    @property
    def uses_tree_attention(self) -> bool:
        return self.capabilities.uses_tree_attention

    @contextmanager
    def override_weights(self, matrices: Mapping[int, Tensor]) -> Iterator[None]:
        """Use these down-projections [hidden, width], by layer, and the model's own in the other layers."""
        previous = self._overrides
        self._overrides = {layer: self._create_downs(layer, matrix) for layer, matrix in matrices.items()}
        try:
            yield
        finally:
            self._overrides = previous

    def split_batches(
        self, tree: PrefixTree, max_nodes: int, *, has_logits: bool = False
    ) -> Iterator[tuple[int, BatchLayout]]:
        """`PrefixTree.split_batches`, within the memory budget, and with a bound on padding where this runner pads."""
        max_nodes = self.budget.limit_pass_tokens(max_nodes, has_logits=has_logits)
        max_cells = None if self.uses_tree_attention else _MAX_CELLS_PER_NODE * max_nodes
        return tree.split_batches(max_nodes, self.device, max_cells)

    def restrict_head(self, tokens: Tensor) -> FrozenLinear:
        """An output layer that computes the logits of `tokens` only."""
        head: FrozenLinear = self._head
        rows = tokens.to(head.matrix.device)
        return type(head)(head.matrix[rows], None if head.bias is None else head.bias[rows], self.dtype, head.pack)

    def find_similar_tokens(self, tokens: Tensor, count: int) -> Tensor:
        """[tokens, count]: for each token, those whose logits rise most along with its own."""
        head: FrozenLinear = self._head
        directions = head.matrix[tokens.to(head.matrix.device)] - compute_mean_row(head.matrix)
        scores = multiply_float32(directions.float(), head.matrix)
        return scores.topk(min(count, scores.shape[1])).indices.to(self.device)

    def run(self, forward_pass: ForwardPass, logit_indices: Tensor | None = None) -> Tensor:
        """Float32 logits [len(logit_indices), vocabulary] at those indices, or nothing if the pass stops early."""
        indices = forward_pass.tokens[:0] if logit_indices is None else logit_indices
        paths, inputs = None, {"input_ids": forward_pass.tokens[None], "position_ids": forward_pass.positions[None]}
        if not self.uses_tree_attention:
            assert isinstance(forward_pass.attention, TreeAttention)
            paths = PaddedPaths(forward_pass.attention, forward_pass.tokens)
            inputs = {"input_ids": paths.tokens}
        limit = self._create_activation_limit(inputs["input_ids"].numel()) if forward_pass.stop is None else None
        try:
            output = self._call_model(_ActivePass(forward_pass, paths, indices, limit), use_cache=False, **inputs)
        except StopForward:
            return torch.empty(0, 0, device=self.device)
        logits: Tensor = output.logits.squeeze(0).to(self.device)
        return logits

    def run_with_cache(self, **inputs: Any) -> Any:
        """The model's own output for `inputs`, with the last position's logits. This is `CacheDecoder`'s model."""
        return self._call_model(None, use_cache=True, **inputs)

    def _create_activation_limit(self, token_count: int) -> ActivationLimit | None:
        """None for a pass that has no gradients, or is too small to need a limit."""
        max_size = self.budget.gradient_size // (threads.MAX_WORKERS if self.device.type == "cpu" else 1)
        if not torch.is_grad_enabled() or token_count * len(self.adapter.layers) * self.budget.layer_size <= max_size:
            return None
        return ActivationLimit(self._model, max_size, is_approximate=not self._is_exact)

    def _call_model(self, active: _ActivePass | None, **inputs: Any) -> Any:
        devices.require_float32(self.device)
        context_token = _current_pass.set(active)
        try:
            return self._model(**inputs)
        finally:
            _current_pass.reset(context_token)

    @torch.no_grad()
    def verify(self) -> None:
        """Select the fastest `capabilities` that give the model's own logits, or raise `Unsupported`."""
        model, architecture = self.adapter.model, self.adapter.architecture
        with use_mode(model, training=False):
            expected = model(torch.tensor(_VERIFICATION_ROWS[1:], device=self.device), use_cache=False).logits[0]
        if not expected.isfinite().all():
            raise Unsupported(f"this {architecture} gives non-finite logits")
        errors: list[Exception] = []

        def is_reproduced(compute_logits: Callable[[], Tensor]) -> bool:
            try:
                actual = compute_logits()
                error = (actual - expected[-len(actual) :]).abs().max()
            except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as cause:
                if find_exhausted_resource(cause):
                    raise
                errors.append(cause)
                return False
            return bool(error <= _VERIFICATION_TOLERANCE * expected.std(-1).mean())

        for uses_tree_attention, can_skip_layers in product((True, False), repeat=2):
            self._set_capabilities(Capabilities(uses_tree_attention, can_skip_layers))
            if is_reproduced(self._compute_tree_logits):
                has_usable_cache = not uses_tree_attention and is_reproduced(self._compute_cached_logits)
                return self._set_capabilities(self.capabilities._replace(has_usable_cache=has_usable_cache))
        raise Unsupported(
            f"{architecture} isn't supported: it gives other logits for a row in a padded batch than for that row alone"
        ) from (errors[-1] if errors else None)

    def _set_capabilities(self, capabilities: Capabilities) -> None:
        self.capabilities, own = capabilities, self.adapter.model.get_decoder().config._attn_implementation
        implementation = _ATTENTION_IMPLEMENTATION if capabilities.uses_tree_attention else own
        self._model.get_decoder().config._attn_implementation = implementation

    def _compute_tree_logits(self) -> Tensor:
        tree = PrefixTree(_VERIFICATION_ROWS)
        layout = tree.build_layout(np.arange(len(tree)), self.device)
        first = ForwardPass.from_tree(TreeAttention(layout), capture_layers=(len(self.adapter.layers) - 1,))
        self.run(first)
        resumed = ForwardPass.from_tree(TreeAttention(layout), start=first.layer_inputs.popitem())
        return self.run(resumed, layout.get_indices(tree.paths[1]))

    def _compute_cached_logits(self) -> Tensor:
        """The last logits of a row that is padded, and whose neighbour is dropped."""
        row = _VERIFICATION_ROWS[1]
        decoder = CacheDecoder(self.run_with_cache, [row[::-1], row[:-2]], self.device)
        logits = [decoder.logits[1:]]
        for token, kept_row in zip(row[-2:], (1, 0), strict=True):
            decoder.advance(torch.tensor([token], device=self.device), [kept_row])
            logits.append(decoder.logits)
        return torch.cat(logits)

    def _replace_modules(self) -> None:
        head, is_exact = self._model.get_output_embeddings(), self._is_exact
        head_class = FrozenLinear if self.dtype == torch.float32 else LowPrecisionHead
        down_paths = {layer.ffn.down.path for layer in self.adapter.layers if layer.ffn}
        create_linear = partial(self._linear_class, dtype=self.dtype, pack=self._pack)
        for layer in self.adapter.layers:
            if layer.experts and not isinstance(layer.experts, InputScaledExperts):
                description = layer.experts.bind(self._model)
                experts = FrozenExperts(description, create_linear, pads_rows=not is_exact)
                description.module.forward = partial(self._run_experts, None if layer.ffn else layer.index, experts)
                self._experts |= {} if layer.ffn else {layer.index: experts}
        for path, module in list(self._model.named_modules()):
            # A subclass with a `forward` of its own, such as a router, may compute more than the product.
            if type(module).forward in (nn.Linear.forward, Conv1D.forward) or module is head or path in down_paths:
                linear_class = head_class if module is head else self._linear_class
                pack = self._pack and (module is not head or self.dtype != torch.float32)
                projection = Projection(path, module)
                linear = linear_class(projection.matrix, projection.bias, self.dtype, pack)
                linear.forward = partial(self._run_linear, linear)  # type: ignore[method-assign]
                # Some models multiply by a layer's `weight` themselves, or round their activations to its dtype.
                linear.weight = view_as_float32(projection.weight.detach())
                self._model.set_submodule(path, linear)
            elif isinstance(module, NewGELUActivation):
                # The same function in one kernel instead of eight. The erf form is 4 times faster, and 0.0005 off.
                self._model.set_submodule(path, nn.GELU("tanh" if is_exact else "none"))

    def _create_downs(self, layer: int, matrix: Tensor) -> list[FrozenLinear]:
        if layer in self._experts:
            return self._experts[layer].create_downs(
                matrix, partial(self._linear_class, dtype=self.dtype, pack=self._pack)
            )
        down = self.adapter.get_ffn(layer).down
        return [self._linear_class(matrix.to(down.weight.device), down.bias, self.dtype, self._pack)]

    def _run_block(self, layer: int, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kw: Any) -> Any:
        if not (active := _current_pass.get()):
            return forward(hidden_states, *args, **kw)
        forward_pass, paths, _, limit = active
        start_layer, states = forward_pass.start if forward_pass.start and self.can_skip_layers else (-1, None)
        if layer < start_layer:
            return (hidden_states, *self._extra_outputs[layer]) if layer in self._extra_outputs else hidden_states
        if layer != start_layer or states is None:
            # Gemma 3n has several residual streams, in a leading dimension.
            states = paths.to_nodes(hidden_states)[: paths.node_count] if paths else hidden_states.flatten(0, -3)[0]
        elif not paths:
            hidden_states = states[None]
        if paths and self.can_skip_layers:
            hidden_states = paths.exchange_inputs(layer, states.to(self.device))
        if layer in forward_pass.capture_layers:
            forward_pass.layer_inputs[layer] = states.to(self.device)
        if layer == forward_pass.stop and not forward_pass.ffn_hook:
            raise StopForward
        output = (partial(limit.run_layer, forward) if limit else forward)(hidden_states, *args, **kw)
        if not isinstance(output, Tensor):
            self._extra_outputs[layer] = (None,) * (len(output) - 1)
        return output

    def _run_linear(self, linear: FrozenLinear, x: Tensor) -> Tensor:
        if self.uses_tree_attention:
            return type(linear).forward(linear, x)
        # The model's own token mixing needs one dtype. A node that several rows share is multiplied once.
        if (paths := _get_paths()) and x.shape[:-1] == paths.shape:
            return paths.to_cells(type(linear).forward(linear, paths.to_nodes(x)).float())
        return type(linear).forward(linear, x).float()

    def _run_down_projection(self, layer: int, linear: FrozenLinear, x: Tensor) -> Tensor:
        keys = paths.to_nodes(x) if (paths := _get_paths()) else x.flatten(0, -2)
        values = FrozenLinear.forward(self._overrides[layer][0] if layer in self._overrides else linear, keys)
        return self._apply_hook(layer, keys, values).view(*x.shape[:-1], -1)

    def _run_experts(self, layer: int | None, experts: FrozenExperts, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """`layer` is None beside a shared expert, which then has the hook."""
        inputs, active = (*args, *kwargs.values()), _current_pass.get()
        x, indices, weights = map(active.paths.to_nodes, inputs) if active and active.paths else inputs
        downs = None if layer is None else self._overrides.get(layer)
        has_hook = bool(layer is not None and active and active.forward_pass.ffn_hook)
        keys, values = experts.run(x, indices, weights, downs, returns_keys=has_hook)
        return self._apply_hook(layer, keys, values).view(len(inputs[0]), -1)

    def _apply_hook(self, layer: int | None, keys: Keys | None, values: Tensor) -> Tensor:
        """The values [nodes, hidden] after the pass's `ffn_hook`, for each of the model's tokens."""
        active = _current_pass.get()
        if active and (hook := active.forward_pass.ffn_hook) and layer is not None and keys is not None:
            count = len(active.forward_pass.tokens)
            cached_values = values[count:]
            if len(cached_values):
                keys, values = keys[:count], values[:count]
            values = hook(layer, keys.to(self.device), values.to(self.device)).to(values.device)
            if layer == active.forward_pass.stop:
                raise StopForward
            if len(cached_values):
                values = torch.cat([values, cached_values])
        values = values if self.uses_tree_attention else values.float()
        return active.paths.to_cells(values) if active and active.paths else values

    def _run_head(self, x: Tensor) -> Tensor:
        head, selected = self._head, x[:, -1:]
        if active := _current_pass.get():
            head, indices = active.forward_pass.head or head, active.logit_indices
            selected = (active.paths.select_nodes(x, indices) if active.paths else x[0, indices.to(x.device)])[None]
        logits: Tensor = type(head).forward(head, selected)
        return logits

    def _run_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        q, k, v = (states.squeeze(0).transpose(0, 1).to(self.device, self.dtype) for states in (query, key, value))
        active = _current_pass.get()
        assert active
        return active.forward_pass.attention(layer, q, k, v, options)[None].to(query.device)


def _get_paths() -> PaddedPaths | None:
    active = _current_pass.get()
    return active.paths if active else None


def _dispatch_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> Any:
    return module.attend(query, key, value, options), None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _dispatch_attention)
