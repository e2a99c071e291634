"""Select a tensor's largest values exactly, in one pass and without sorting it.

A sample brackets the threshold. Values above the bracket are selected at once, and only those inside it are ranked.
"""

__lazy_modules__ = ["numpy"]

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from surgery.merging.backends import DeviceArray
from surgery.merging.tensor_group import TensorGroup

_SAMPLE_SIZE = 1 << 14
_SAMPLE_STRIDE = 2_654_435_761  # A prime, so that the sample has no period in common with the rows.
_MARGIN = 4 * math.isqrt(_SAMPLE_SIZE) // 2  # Four standard deviations of a rank in the sample.

type KeyFunction = Callable[[Any], DeviceArray]


def select_largest(group: TensorGroup, compute_keys: KeyFunction, count: int, prefer_last: bool = False) -> DeviceArray:
    """The mask of the `count` largest keys. Keys are non-negative, and those of zero are never selected.

    Args:
        compute_keys: An elementwise function of a block's `rows`.
        prefer_last: Among equal keys, select those with the highest indices, not the lowest.
    """
    if count <= 0:
        return group.create_mask()
    if group.size > 2 * _SAMPLE_SIZE:
        indices = np.sort(np.arange(_SAMPLE_SIZE) * _SAMPLE_STRIDE % group.size)
        (keys,) = group.backend.map(compute_keys, [np.divmod(indices, group.row_length)])
        sample = np.sort(group.backend.to_numpy(keys))
        rank = int(_SAMPLE_SIZE * (1 - count / group.size))
        low = float(sample[rank - _MARGIN]) if rank >= _MARGIN else 0
        high = float(sample[rank + _MARGIN]) if rank + _MARGIN < _SAMPLE_SIZE else math.inf
        if (mask := _select_in_bracket(group, compute_keys, count, prefer_last, low, high)) is not None:
            return mask
    return _select_in_bracket(group, compute_keys, count, prefer_last, 0, math.inf)


def _select_in_bracket(
    group: TensorGroup, compute_keys: KeyFunction, count: int, prefer_last: bool, low: float, high: float
) -> DeviceArray | None:
    """None if the threshold isn't between `low` and `high`."""
    mask, backend = group.create_mask(), group.backend

    def scan_block(rows: slice) -> tuple[int, slice, Any, Any]:
        keys, is_above = compute_keys(rows).reshape(-1), mask[rows].reshape(-1)
        group.xp.greater(keys, high, out=is_above)
        candidates = group.xp.argwhere((keys >= low if low else keys > 0) ^ is_above)[:, 0]
        indices = backend.to_numpy(candidates).astype(np.uint32)
        return int(group.xp.count_nonzero(is_above)), rows, indices, backend.to_numpy(keys[candidates])

    blocks = group.map_blocks(scan_block)
    remaining = count - sum(above_count for above_count, *_ in blocks)
    keys = np.concatenate([block_keys for *_, block_keys in blocks])
    if remaining < 0 or (low and remaining > len(keys)):
        return None
    if not (remaining := min(remaining, len(keys))):
        return mask
    keys.partition(len(keys) - remaining)
    threshold = keys[len(keys) - remaining]
    tie_quota = remaining - np.count_nonzero(keys > threshold)
    for _, rows, indices, block_keys in reversed(blocks) if prefer_last else blocks:
        if not len(indices):
            continue
        is_selected = block_keys > threshold
        ties = np.flatnonzero(block_keys == threshold)[:: -1 if prefer_last else 1][:tie_quota]
        is_selected[ties], tie_quota = True, tie_quota - len(ties)
        mask[rows].reshape(-1)[backend.from_numpy(indices.astype(np.int64))] = backend.from_numpy(is_selected)
    return mask
