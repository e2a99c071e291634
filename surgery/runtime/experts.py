"""A layer's routed experts as one wide FFN, whose keys are the routing-weighted activations of every expert.

With E experts of `width` neurons, that FFN's down-projection is [hidden, E * width], and a key is zero outside the
blocks of the experts that its token is routed to.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surgery.architectures.experts import RoutedExperts
from surgery.runtime.numerics.kernels import FrozenLinear

LinearFactory = Callable[[Tensor, Tensor | None], FrozenLinear]

# oneDNN compiles a kernel for each number of rows, so more than this many are padded to a multiple of it.
_ROW_STEP = 16


@dataclass(frozen=True)
class RoutedKeys:
    """Keys [N, expert_count * width] without their zeros. Indexing, `float`, `to` and `@` act as on that matrix."""

    activations: Tensor  # [N, top_k, width]
    experts: Tensor  # [N, top_k]
    expert_count: int

    def __getitem__(self, rows: Tensor | slice) -> "RoutedKeys":
        return RoutedKeys(self.activations[rows], self.experts[rows], self.expert_count)

    def __matmul__(self, matrix: Tensor) -> Tensor:
        blocks = matrix.unflatten(0, (self.expert_count, -1)).unbind()
        rows, products = zip(*((rows, keys @ blocks[expert]) for expert, rows, keys in self.iter_blocks()), strict=True)
        pairs = torch.cat(products)
        return pairs.new_zeros(len(self.experts), matrix.shape[1]).index_add(0, torch.cat(rows), pairs)

    def float(self) -> "RoutedKeys":
        return replace(self, activations=self.activations.float())

    def to(self, device: torch.device) -> "RoutedKeys":
        return RoutedKeys(self.activations.to(device), self.experts.to(device), self.expert_count)

    def iter_blocks(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each expert that has tokens, with their indices [n] and its block of their keys [n, width]."""
        order = self.experts.flatten().argsort(stable=True)
        counts = self.experts.flatten().bincount(minlength=self.expert_count).tolist()
        rows, keys = order // self.experts.shape[1], self.activations.flatten(0, 1).index_select(0, order)
        for expert, block in enumerate(zip(rows.split(counts), keys.split(counts), strict=True)):
            if counts[expert]:
                yield expert, *block


Keys = Tensor | RoutedKeys


def iter_key_blocks(keys: Keys) -> Iterator[tuple[int, Tensor | slice, Tensor]]:
    """`RoutedKeys.iter_blocks`, with a dense FFN's keys as one block."""
    return keys.iter_blocks() if isinstance(keys, RoutedKeys) else iter([(0, slice(None), keys)])


class FrozenExperts:
    """Runs fused experts with a `FrozenLinear` for each expert's projections."""

    def __init__(self, experts: RoutedExperts, create_linear: LinearFactory, pads_rows: bool) -> None:
        self._module, self._activate, self._row_step = experts.module, experts.activate, _ROW_STEP if pads_rows else 1
        input_name = "gate_up_proj" if self._module.has_gate else "up_proj"
        self._inputs, self._downs = (
            self._create_linears(name, weight.mT if experts.transposed else weight, create_linear)
            for name in (input_name, "down_proj")
            for weight in [getattr(self._module, name)]
        )

    def create_downs(self, matrix: Tensor, create_linear: LinearFactory) -> list[FrozenLinear]:
        """Down-projections for `run`, from the wide `matrix` [hidden, experts * width]."""
        blocks = matrix.to(self._module.down_proj.device).unflatten(1, (len(self._downs), -1)).transpose(0, 1)
        return self._create_linears("down_proj", blocks, create_linear)

    def run(
        self, x: Tensor, experts: Tensor, weights: Tensor, downs: Sequence[FrozenLinear] | None, returns_keys: bool
    ) -> tuple[RoutedKeys | None, Tensor]:
        """The keys and the float32 output [N, hidden], for `x` [N, hidden] and its routing, both [N, top_k]."""
        module, downs, top_k = self._module, downs or self._downs, experts.shape[1]
        x, experts, weights = (tensor.to(module.down_proj.device) for tensor in (x, experts, weights))
        # Each (token, expert) pair gets a row, sorted by expert. Padding rows compute token 0, and nothing reads them.
        sorted_experts, order = experts.flatten().sort(stable=True)
        counts = sorted_experts.bincount(minlength=len(downs))
        padding = (-counts % self._row_step) * (counts > self._row_step)
        pair_rows = torch.empty_like(order)
        pair_rows[order] = torch.arange(len(order), device=x.device) + (padding.cumsum(0) - padding)[sorted_experts]
        sizes = (counts + padding).tolist()
        tokens = order.new_zeros(sum(sizes))
        tokens[pair_rows] = torch.arange(len(order), device=x.device) // top_k

        activations, outputs = [], []
        for expert, rows in enumerate(x.index_select(0, tokens).split(sizes)):
            if len(rows):
                activations.append(self._activate(self._inputs[expert].forward(rows)))
                outputs.append(downs[expert].forward(activations[-1]))
        pairs = torch.cat(outputs).index_select(0, pair_rows).float()
        if getattr(module, "has_post_expert_norm", False):
            pairs = module._apply_post_expert_norm(pairs, experts.flatten())
        values = torch.bmm(weights.float()[:, None], pairs.unflatten(0, experts.shape))[:, 0]
        if not returns_keys:
            return None, values
        keys = torch.cat(activations).index_select(0, pair_rows).unflatten(0, experts.shape) * weights[..., None]
        return RoutedKeys(keys, experts, len(downs)), values

    def _create_linears(self, name: str, matrices: Tensor, create_linear: LinearFactory) -> list[FrozenLinear]:
        biases = getattr(self._module, f"{name}_bias") if self._module.has_bias else [None] * len(matrices)
        return [create_linear(matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]
