"""Drift: the numeric distance between a tensor's old and new bytes."""

__lazy_modules__ = ["ledger.core.numerics.arrays", "numpy"]

import math
import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ledger.core.dtypes import DTYPES, get_item_size
from ledger.core.numerics.arrays import NUMPY_DTYPES, Array
from ledger.core.numerics.dequantisation import DEQUANTISABLE_DTYPES, dequantise_tensor
from ledger.core.segments import Difference, Json, Tensor
from ledger.utils.content import BLOCK_SIZE, Buffer, Content

_TILE_SIZE = BLOCK_SIZE // 8
_MAX_DOT_LENGTH = 4096  # BLAS would start threads of its own for a longer dot product.
_MIN_FLOAT32_SUM = 1e-28  # Below this, squares that underflowed could be more than 1e-5 of a tile's sum.
_NARROW_FLOATS = ("BF16", "F16", "F8_E4M3", "F8_E5M2")
_REAL_DTYPES = {dtype for dtype, (_, name) in DTYPES.items() if name and dtype != "C64"} | DEQUANTISABLE_DTYPES
_thread_state = threading.local()

TileSums = tuple[int, int, float, float, float]
"""The changed and the non-finite count, the sums of squares of the difference and the old values, and max_abs."""


def is_numeric(difference: Difference) -> bool:
    """Whether the two sides can be compared value by value."""
    before, after = difference.before, difference.after
    return (
        isinstance(before, Tensor)
        and isinstance(after, Tensor)
        and before.shape == after.shape
        and {before.dtype, after.dtype} <= _REAL_DTYPES
    )


def measure_drift(difference: Difference, old: Content | None, new: Content | None) -> Json:
    """The drift of a difference. Without both sides' bytes, all that is known is that they changed."""
    before, after = difference.before, difference.after
    if before is None or after is None:
        return {"type": "removed" if after is None else "created"}
    if old is not None and new is not None and is_numeric(difference):
        assert isinstance(before, Tensor) and isinstance(after, Tensor)
        return summarize_tiles(_map_tiles(before, old, after, new, _select_measure(before, after)))
    return {"type": "bytes"}


def measure_tiles(tensor: Tensor, old: Buffer, new: Buffer) -> list[TileSums]:
    """The sums for `summarize_tiles`, of one block of `tensor` before and after a change that keeps its dtype."""
    old_values, new_values = (np.frombuffer(block, NUMPY_DTYPES[tensor.dtype]) for block in (old, new))
    return _map_array_tiles(old_values, new_values, _select_measure(tensor, tensor))


def summarize_tiles(tiles: Iterable[TileSums]) -> Json:
    """The drift of a tensor, from the sums of all of its tiles."""
    changed, nonfinite, squares, base, maxima = zip((0, 0, 0.0, 0.0, 0.0), *tiles, strict=True)
    drift = {
        "changed": sum(changed),
        "nonfinite": sum(nonfinite),
        "max_abs": max(maxima),
        "l2": math.sqrt(sum(squares)),
        "relative": math.sqrt(sum(squares) / sum(base)) if any(base) else None,
    }
    return {"type": "numeric"} | drift if all(math.isfinite(v or 0) for v in drift.values()) else {"type": "bytes"}


def count_new_nonfinite(difference: Difference, old: Content | None, new: Content) -> int:
    """Count the NaN and infinite values that were finite before. Across shapes, the increase in their count."""
    before, after = difference.before, difference.after
    assert isinstance(after, Tensor)
    if old is None or not isinstance(before, Tensor):
        return _count_nonfinite(after, new)
    if not is_numeric(difference):
        return max(0, _count_nonfinite(after, new) - _count_nonfinite(before, old))
    return sum(_map_tiles(before, old, after, new, lambda a, b: int(np.count_nonzero(_is_finite(a) & ~_is_finite(b)))))


def _count_nonfinite(tensor: Tensor, content: Content) -> int:
    tensor, content = dequantise_tensor(tensor, content)
    if tensor.dtype not in NUMPY_DTYPES or NUMPY_DTYPES[tensor.dtype].kind in "biu":
        return 0
    blocks = (np.frombuffer(block, NUMPY_DTYPES[tensor.dtype]) for block in content.iter_blocks())
    return sum(int(np.count_nonzero(~_is_finite(values))) for values in blocks)


def _is_finite(values: Array) -> Array:
    with np.errstate(all="ignore"):
        is_finite: Array = np.isfinite(values)
    return is_finite


def _map_tiles[R](
    before: Tensor, old: Content, after: Tensor, new: Content, function: Callable[[Array, Array], R]
) -> Iterator[R]:
    """Call `function` on the old and new values of each tile, which is small enough to stay in the CPU's cache."""
    (before, old), (after, new) = dequantise_tensor(before, old), dequantise_tensor(after, new)
    old_width, new_width = get_item_size(before.dtype), get_item_size(after.dtype)

    def map_block(offset: int, count: int) -> list[R]:
        first, count = offset // new_width, count // new_width
        old_values = np.frombuffer(old.read(first * old_width, count * old_width), NUMPY_DTYPES[before.dtype])
        new_values = np.frombuffer(new.read(offset, count * new_width), NUMPY_DTYPES[after.dtype])
        return _map_array_tiles(old_values, new_values, function)

    if new.size <= BLOCK_SIZE:
        return iter(map_block(0, new.size))
    return (result for results in new.map_blocks(map_block) for result in results)


def _map_array_tiles[R](old_values: Array, new_values: Array, function: Callable[[Array, Array], R]) -> list[R]:
    with np.errstate(all="ignore"):
        return [
            function(old_values[start : start + _TILE_SIZE], new_values[start : start + _TILE_SIZE])
            for start in range(0, len(new_values), _TILE_SIZE)
        ]


def _select_measure(before: Tensor, after: Tensor) -> Callable[[Array, Array], TileSums]:
    return _measure_narrow_tile if before.dtype in _NARROW_FLOATS and after.dtype in _NARROW_FLOATS else _measure_tile


def _measure_narrow_tile(old_values: Array, new_values: Array) -> TileSums:
    """float32 holds these values exactly, in half the memory. If a sum leaves its range, float64 takes over."""
    if not hasattr(_thread_state, "buffers"):  # New arrays for each tile would cost more in page faults than the sums.
        _thread_state.buffers = np.empty((2, _TILE_SIZE), np.float32)
    original, delta = _thread_state.buffers[:, : len(new_values)]
    _copy_as_float32(old_values, original)
    _copy_as_float32(new_values, delta)
    delta -= original
    changed = int(np.count_nonzero(_find_changed(old_values, new_values, delta)))
    squares, base = _sum_squares(delta), _sum_squares(original)
    if not math.isfinite(squares + base) or base < _MIN_FLOAT32_SUM or (changed and squares < _MIN_FLOAT32_SUM):
        return _measure_tile(old_values, new_values)
    return changed, 0, squares, base, _get_max_abs(delta)


def _measure_tile(old_values: Array, new_values: Array) -> TileSums:
    original, delta = old_values.astype(np.float64), new_values.astype(np.float64)
    delta -= original
    differs = _find_changed(old_values, new_values, delta)
    squares, nonfinite = _sum_squares(delta), 0
    if not math.isfinite(squares):
        finite = np.isfinite(delta)
        original, delta, nonfinite = original[finite], delta[finite], int(np.count_nonzero(differs & ~finite))
        squares = _sum_squares(delta)
    return int(np.count_nonzero(differs)), nonfinite, squares, _sum_squares(original), _get_max_abs(delta)


def _copy_as_float32(values: Array, output: Array) -> None:
    if values.dtype == NUMPY_DTYPES["BF16"]:  # A shift is vectorized, unlike the conversion in ml_dtypes.
        bits = output.view(np.uint32)
        bits[:] = values.view(np.uint16)
        bits <<= 16
    else:
        output[:] = values


def _find_changed(old_values: Array, new_values: Array, delta: Array) -> Array:
    """Within one dtype the bits are compared, so that a NaN equals itself and -0 differs from 0."""
    bits = f"u{old_values.itemsize}"
    differs: Array = (
        old_values.view(bits) != new_values.view(bits) if old_values.dtype == new_values.dtype else delta != 0
    )
    return differs


def _sum_squares(values: Array) -> float:
    if len(values) <= _MAX_DOT_LENGTH:
        return float(values.dot(values))
    rows = values.reshape(-1, math.gcd(len(values), _MAX_DOT_LENGTH))
    return float(np.vecdot(rows, rows).sum(dtype=np.float64))


def _get_max_abs(delta: Array) -> float:
    """Overwrites `delta`."""
    return float(np.abs(delta, out=delta).max(initial=0))
