"""The matrix that an edit changes in a layer, and the stored tensors that hold it.

It is the down-projection of the layer's dense FFN or shared expert. Where a layer has only routed experts, it is their
down-projections side by side, one *block* of columns for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ledger import Array, LowRank
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.neuron_layouts import TensorSlice
from surgery.errors import Unsupported
from surgery.runtime.tensors import to_torch


@dataclass(frozen=True)
class DownProjection:
    """A matrix [hidden, width] in blocks of equal width."""

    blocks: Sequence[Tensor]
    """Views of the model's weights, each [hidden, block width]."""
    stored_slices: Sequence[TensorSlice]
    """Where each block is in the checkpoint."""

    @classmethod
    def find(cls, adapter: ArchitectureAdapter, layer: int, tensors: Mapping[str, Any]) -> Self:
        """Raises `Unsupported` if the layer has no matrix that maps its keys linearly to its output."""
        if adapter.get_layer(layer).ffn or not adapter.layers[layer].experts:
            down = adapter.get_ffn(layer).down
            return cls([down.matrix], [TensorSlice(adapter.get_stored_name(down.name, tensors), None, down.transposed)])
        experts = adapter.get_experts(layer)
        if getattr(experts.module, "has_post_expert_norm", True):
            raise Unsupported(
                f"the output of {experts.path} in {adapter.architecture} isn't a weighted sum of its experts' "
                "down-projections, so they can't be edited"
            )
        blocks = [experts.get_values(experts.get_slices(expert).down) for expert in range(experts.count)]
        return cls(blocks, [slices.down for slices in adapter.get_stored_experts(layer, tensors)])

    @property
    def width(self) -> int:
        return len(self.blocks) * self.blocks[0].shape[1]

    @property
    def stored_names(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.stored_slices))

    def get_matrix(self, device: torch.device) -> Tensor:
        """The model's current values. For a single block this is a view."""
        return _join_blocks(self.blocks).to(device)

    def to_matrix(self, stored: Mapping[str, Array], device: torch.device) -> Tensor:
        """The matrix that these tensors hold, by stored name, in their dtype."""
        tensors = {name: to_torch(stored[name]).to(device) for name in self.stored_names}
        return _join_blocks([part.select(tensors[part.name]) for part in self.stored_slices])

    def to_stored_tensors(self, matrix: Tensor) -> dict[str, Tensor]:
        """Views of `matrix`, as they are named and shaped in the checkpoint."""
        first, blocks = self.stored_slices[0], matrix.unflatten(1, (len(self.blocks), -1)).transpose(0, 1)
        blocks = blocks.mT if first.transposed else blocks
        return dict(zip(self.stored_names, blocks if first.expert is None else [blocks], strict=True))

    def quantise_update(self, values: Tensor, readers: Tensor) -> dict[str, LowRank]:
        """The update `values @ readers.T`, by stored name. A block whose readers are all zero keeps its bytes."""
        first = self.stored_slices[0]
        pairs = [_reduce_rank(values, block) for block in readers.chunk(len(self.blocks))]
        pairs = [(right, left) if first.transposed else (left, right) for left, right in pairs]
        if first.expert is None:
            named_pairs = zip(self.stored_names, pairs, strict=True)
            return {name: LowRank.quantise(left, right) for name, (left, right) in named_pairs if left.numel()}
        rank = max(left.shape[1] for left, _ in pairs)
        stacks = (
            torch.stack([torch.nn.functional.pad(factor, (0, rank - factor.shape[1])) for factor in side])
            for side in zip(*pairs, strict=True)
        )
        return {first.name: LowRank.quantise(*stacks)} if rank else {}


def _join_blocks(blocks: Sequence[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.hstack(list(blocks))


def _reduce_rank(values: Tensor, readers: Tensor) -> tuple[Tensor, Tensor]:
    """The same product without the readers that are zero, and with a rank of at most its smaller dimension."""
    is_used = readers.any(0)
    values, readers = values[:, is_used], readers[:, is_used]
    size = min(len(values), len(readers))
    if values.shape[1] <= size:
        return values, readers
    identity = torch.eye(size, device=values.device)
    return (identity, readers @ values.T) if size == len(values) else (values @ readers.T, identity)
