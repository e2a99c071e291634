"""Sums and products over keys, block by block.

A matrix over a dense FFN's keys is [width, width]. Over routed experts' keys it is block-diagonal, and held as
[experts, block width, block width], so that time and memory grow only linearly with the number of experts.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from surgery.runtime.experts import Keys, RoutedKeys, iter_key_blocks
from surgery.runtime.numerics.kernels import accumulate_gram, apply_linear
from surgery.runtime.runner import ModelRunner


def get_blocks(matrix: Tensor) -> Tensor:
    """A view as [blocks, block width, block width]."""
    return matrix if matrix.ndim == 3 else matrix[None]


def get_width(matrix: Tensor) -> int:
    return matrix.shape[:-1].numel()


def count_grams(runner: ModelRunner, layers: Iterable[int]) -> int:
    """For how many of `layers` one pass may accumulate the keys' Gram matrix."""
    sizes = (
        layer.ffn.width**2 if layer.ffn else layer.experts.count * layer.experts.width**2 if layer.experts else 1
        for layer in map(runner.adapter.get_layer, layers)
    )
    return runner.budget.count_grams(max(sizes, default=1))


def create_gram(keys: Keys) -> Tensor:
    """Zeros for `accumulate_key_gram`."""
    if isinstance(keys, RoutedKeys):
        return torch.zeros(keys.expert_count, *keys.activations.shape[-1:] * 2, device=keys.activations.device)
    return torch.zeros(keys.shape[-1:] * 2, device=keys.device)


def accumulate_key_gram(total: Tensor, keys: Keys, scales: Tensor | None = None) -> None:
    """Add Σ scale² k kᵀ to the lower triangle of each block of `total`."""
    for block, rows, part in iter_key_blocks(keys.float()):
        accumulate_gram(
            get_blocks(total)[block], (part if scales is None else part * scales[rows, None]).T.contiguous()
        )


def accumulate_keys(sums: Tensor, indices: Tensor, keys: Keys, weights: Tensor) -> None:
    """Add each key times its weight to the row of `sums` [rows, width] that `indices` gives."""
    for block, rows, part in iter_key_blocks(keys.float()):
        columns = sums.narrow(1, block * part.shape[1], part.shape[1])
        columns.index_add_(0, indices[rows], part * weights[rows, None])


def multiply_blocks(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T`, for `rows` [n, width] and a block-diagonal `matrix`."""
    blocks = get_blocks(matrix)
    pairs = zip(rows.chunk(len(blocks), 1), blocks, strict=True)
    return torch.hstack([apply_linear(part.contiguous(), block) for part, block in pairs])
