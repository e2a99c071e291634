"""Low-rank updates to down-projections, and a forward pass through a model that has them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surgery.data.tokenization import Tokens
from surgery.runtime.experts import Keys
from surgery.runtime.numerics.kernels import FrozenLinear
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree


class Factors(NamedTuple):
    """The update `values @ readers.T` to a matrix [hidden, width]."""

    values: Tensor  # [hidden, rank]
    readers: Tensor  # [width, rank]


def stack_values(factors: Mapping[int, Factors]) -> Tensor:
    """[layers, rank, hidden]"""
    return torch.stack([values.T for values, _ in factors.values()])


def replace_values(factors: Mapping[int, Factors], values: Tensor) -> dict[int, Factors]:
    """The same readers with `values` [layers, rank, hidden]."""
    return {layer: Factors(rows.T, factors[layer].readers) for layer, rows in zip(factors, values, strict=True)}


def compute_updated_logits(
    runner: ModelRunner,
    factors: Mapping[int, Factors],
    rows: Sequence[Tokens],
    output_counts: Sequence[int],
    head: FrozenLinear | None = None,
) -> Tensor:
    """The logits at the last `output_counts` positions of each row, differentiable in the factors."""
    tree = PrefixTree(rows)
    layout = tree.build_layout(np.arange(len(tree)), runner.device)

    def add_update(layer: int, keys: Keys, output: Tensor) -> Tensor:
        return output + keys.float() @ factors[layer].readers @ factors[layer].values.T if layer in factors else output

    nodes = tree.get_nodes(np.arange(len(rows)), tree.lengths - np.array(output_counts))
    forward_pass = ForwardPass.from_tree(TreeAttention(layout), ffn_hook=add_update, head=head)
    return runner.run(forward_pass, layout.get_indices(nodes))
