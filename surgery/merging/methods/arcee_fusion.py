"""Arcee Fusion."""

__lazy_modules__ = ["numpy"]

from typing import Any

import numpy as np

from ledger import Json
from surgery.merging.backends import DeviceArray
from surgery.merging.methods.base import MergeMethod
from surgery.merging.tensor_group import TensorGroup

_SMOOTHING = 1e-8


class ArceeFusion(MergeMethod):
    """Takes the model's values where their importance is an outlier, and keeps the base's elsewhere.

    A value's importance is its change, times the KL divergence between the softmaxes of its row in the two models.
    """

    name = "arcee_fusion"
    max_models = 1

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        divergences = group.xp.concatenate(group.map_blocks(lambda rows: _compute_divergences(group, rows)))

        def compute_importance(rows: slice) -> DeviceArray:
            return abs(group.read_offsets(rows)[0]) * divergences[rows]

        importance = np.empty((len(divergences), group.row_length), group.backend.to_numpy(divergences).dtype)
        group.map_blocks(lambda rows: group.backend.store(importance[rows], compute_importance(rows)))
        ranks, flat_importance = [(group.size - 1) * quarter // 4 for quarter in (1, 2, 3)], importance.reshape(-1)
        flat_importance.partition(ranks)
        lower, median, upper = flat_importance[ranks]
        if not np.isfinite(threshold := float(median + 1.5 * (upper - lower))) or not bool(divergences.max() < np.inf):
            raise FloatingPointError

        def compute_block(rows: slice) -> DeviceArray:
            base, model = group.read_inputs(rows)
            return group.xp.where(compute_importance(rows) >= threshold, model, base)

        return group.compute_result(compute_block)


def _compute_divergences(group: TensorGroup, rows: slice) -> DeviceArray:
    """KL(softmax(model) ‖ softmax(base)), `[rows, 1]`."""
    xp = group.xp

    def compute_softmax(block: DeviceArray) -> DeviceArray:
        logits = group.backend.convert(block, xp.float64)
        exponentials = xp.exp(logits - xp.amax(logits, 1)[:, None])
        return exponentials / exponentials.sum(1)[:, None] + _SMOOTHING

    q, p = map(compute_softmax, group.read_inputs(rows))
    # p - q sums to 0. Subtracting it term by term cancels the first order, whose rounding errors would dominate.
    divergences = (p * xp.log1p((p - q) / q) - (p - q)).sum(1)[:, None]
    return group.backend.convert(divergences, group.float_type)
