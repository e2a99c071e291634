"""The drift of many small tensors at once. One at a time, NumPy's cost a call would be most of a wide commit."""

from collections.abc import Sequence

import numpy as np

from ledger.core.numerics.arrays import NUMPY_DTYPES
from ledger.core.segments import Json
from ledger.utils.content import Buffer


def measure_row_drifts(dtype: str, old: Sequence[Buffer], new: Sequence[Buffer]) -> list[Json | None]:
    """`measure_drift` for pairs of one real dtype and one nonzero size. None where a sum is not finite."""
    old_rows, new_rows = (
        np.frombuffer(b"".join(side), NUMPY_DTYPES[dtype]).reshape(len(old), -1) for side in (old, new)
    )
    changed = np.count_nonzero(old_rows.view(f"u{old_rows.itemsize}") != new_rows.view(f"u{old_rows.itemsize}"), axis=1)
    with np.errstate(all="ignore"):
        original = old_rows.astype(np.float64)
        delta = new_rows.astype(np.float64) - original
        squares, base = np.vecdot(delta, delta), np.vecdot(original, original)
        relative = np.sqrt(np.divide(squares, base, out=np.zeros_like(base), where=base > 0))
        columns = (
            changed,
            np.abs(delta).max(axis=1),
            np.sqrt(squares),
            relative,
            base,
            np.isfinite(squares + base + relative),
        )
    return [
        {
            "type": "numeric",
            "changed": count,
            "nonfinite": 0,
            "max_abs": largest,
            "l2": l2,
            "relative": ratio if norm else None,
        }
        if is_finite
        else None
        for count, largest, l2, ratio, norm, is_finite in zip(*(column.tolist() for column in columns), strict=True)
    ]
