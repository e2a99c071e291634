"""Second moments on reference text: of a layer's keys, and of the gradients at its values.

To second order, an update U to a down-projection costs tr(U C Uᵀ G) / 2 nats a token on such text, where C = E[k kᵀ]
and G = E[g gᵀ]. Each is kept as a whitening map, under which that cost is a plain squared length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ledger import Refused, track_progress
from surgery.data.tokenization import Tokens
from surgery.editing.key_blocks import accumulate_key_gram, create_gram
from surgery.runtime.experts import Keys
from surgery.runtime.numerics.kernels import apply_linear
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree

# Relative to the median neuron, since a few with massive activations can outweigh all the others.
KEY_RIDGE = 0.02
GRADIENT_RIDGE = 0.1
# An expert that the reference text rarely reaches may serve other text, so its moment is raised to this share.
MIN_EXPERT_SHARE = 0.25
# G is [hidden, hidden], and a backward pass is costly, so it is measured on this share of the texts.
GRADIENT_TEXT_SHARE = 0.375
GRADIENT_BATCH_ROWS = 8


@dataclass(frozen=True)
class Moments:
    whitener: Tensor
    """[width, width] or a block for each expert, with `whitenerᵀ whitener` the inverse of C."""
    value_transform: Tensor
    """[hidden, hidden]: `u @ value_transform` is a change of value whose cost under G is about |u|²."""


@torch.no_grad()
def compute_key_moments(runner: ModelRunner, rows: Sequence[Tokens], layers: Sequence[int]) -> dict[int, Tensor]:
    """The lower triangle of C for each layer."""
    tree = PrefixTree(rows)
    sums: dict[int, Tensor] = {}
    with track_progress("Measuring keys (once for these layers)", len(tree)) as advance:
        for first, layout in runner.split_batches(tree, 2048):
            new_nodes = slice(int(np.searchsorted(layout.nodes, first)), len(layout.nodes))

            def accumulate(layer: int, keys: Keys, values: Tensor, new_nodes: slice = new_nodes) -> Tensor:
                if layer in layers:
                    if layer not in sums:
                        sums[layer] = create_gram(keys)
                    accumulate_key_gram(sums[layer], keys[new_nodes])
                return values

            runner.run(ForwardPass.from_tree(TreeAttention(layout), ffn_hook=accumulate, stop=max(layers)))
            advance(new_nodes.stop - new_nodes.start)
    return {layer: total.div_(len(tree)).tril_() for layer, total in sums.items()}


def compute_gradient_moments(runner: ModelRunner, rows: Sequence[Tokens], layers: Sequence[int]) -> dict[int, Tensor]:
    """G for each layer, from the gradient of the text's log-likelihood."""
    sums = {layer: torch.zeros((runner.adapter.hidden_size,) * 2, device=runner.device) for layer in layers}
    rows, count = rows[: math.ceil(GRADIENT_TEXT_SHARE * len(rows))], 0
    with track_progress("Measuring gradients (once for these layers)", len(rows)) as advance:
        for start in range(0, len(rows), GRADIENT_BATCH_ROWS):
            gradients = _compute_gradients(runner, rows[start : start + GRADIENT_BATCH_ROWS], layers)
            for layer, gradient in zip(layers, gradients, strict=True):
                columns = gradient.T.contiguous()
                sums[layer] += apply_linear(columns, columns)
            count += len(gradients[0])
            advance(len(rows[start : start + GRADIENT_BATCH_ROWS]))
    return {layer: total / count for layer, total in sums.items()}


def compute_whiteners(keys: Tensor, gradients: Tensor) -> Moments:
    """Factor C, from its lower triangle, and G. The ridges cover dead neurons and directions that no text reached."""
    diagonal = keys.diagonal(dim1=-2, dim2=-1)
    if not (keys.sum().isfinite() and gradients.isfinite().all() and diagonal.any() and gradients.trace() > 0):
        raise Refused("a layer to edit is dead or gives non-finite values on reference text: choose other layers")
    median = diagonal[diagonal > 0].median()
    if keys.ndim == 3:
        diagonal += (MIN_EXPERT_SHARE * median - diagonal.median(1, keepdim=True).values).clamp(min=0)
    # The second term keeps the rounding of massive activations from making the matrix indefinite.
    diagonal += KEY_RIDGE * median + 1e-4 * diagonal
    factor, failed = torch.linalg.cholesky_ex(keys)
    if failed.any():
        raise Refused("the keys' second moment is singular even with a ridge: use more reference text, or other layers")
    del keys, diagonal  # Each of these matrices may take a gigabyte.
    whitener = torch.zeros_like(factor, memory_format=torch.contiguous_format)
    whitener.diagonal(dim1=-2, dim2=-1).fill_(1)
    torch.linalg.solve_triangular(factor, whitener, upper=False, out=whitener)
    del factor
    costs, directions = torch.linalg.eigh(gradients)
    scales = (costs.clamp(min=0) + GRADIENT_RIDGE * costs.mean()).rsqrt()
    return Moments(whitener, (directions * scales) @ directions.T)


@torch.enable_grad()
def _compute_gradients(runner: ModelRunner, rows: Sequence[Tokens], layers: Sequence[int]) -> list[Tensor]:
    tree = PrefixTree(rows)
    layout = tree.build_layout(np.arange(len(tree)), runner.device)
    shape = len(layout.tokens), runner.adapter.hidden_size
    offsets = {layer: torch.zeros(shape, device=runner.device, requires_grad=True) for layer in layers}
    # Every layer gives float32, so that a layer's G doesn't depend on which others are measured with it.
    forward_pass = ForwardPass.from_tree(
        TreeAttention(layout), ffn_hook=lambda layer, _, values: values.float() + offsets.get(layer, 0)
    )
    # The prefix of a text isn't the model's own, and its first position is an attention sink.
    logit_indices = layout.get_indices(tree.paths[:, 5:-1].ravel())
    labels = torch.tensor([row[6:] for row in rows], device=runner.device).flatten()
    loss = torch.nn.functional.cross_entropy(runner.run(forward_pass, logit_indices), labels, reduction="sum")
    return [gradient[layout.positions > 0] for gradient in torch.autograd.grad(loss, list(offsets.values()))]
