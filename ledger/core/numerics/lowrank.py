"""Low-rank updates in an arithmetic that gives the same bytes on every machine, so that factors can stand for bytes.

For a matrix W, with each step rounded to the nearest even float32:

    P = left @ right.T                          exact, as the factors are integers, and then rounded
    W' = W + (P * left_scale[i]) * right_scale[j]

and W' is rounded to the dtype of W. Products of 16-bit integers add up in float64 without rounding, in any order.

A stack of matrices, such as fused experts, has factors for each. One whose `left_scale` is all zero keeps its bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ledger.core.dtypes import get_item_size
from ledger.core.numerics import arrays
from ledger.core.numerics.arrays import Array
from ledger.errors import UsageError
from ledger.utils.content import Buffer, Bytes, Content

LOW_RANK_DTYPES = ("F32", "F16", "BF16")
MAX_RANK = 1 << 20
_INT16_MAX = 32767
_TILE_SIZE = 1 << 17  # Elements worked on at once: they stay in the processor's cache through every step.
_MAX_PRODUCT_SIZE = 1 << 18  # Multiplications. OpenBLAS would start threads of its own, beside ours, for more.
_MIN_PANEL_WIDTH = 16


@dataclass(frozen=True, eq=False)
class LowRank:
    """A quantised update `left @ right.T`. Build one with `quantise`.

    For a stack of matrices, each array has a leading axis that indexes them.
    """

    left: Array
    """int16, [rows, rank]"""
    left_scale: Array
    """float32, [rows]"""
    right: Array
    """int16, [columns, rank]"""
    right_scale: Array
    """float32, [columns]"""

    def __post_init__(self) -> None:
        for factor, scale in ((self.left, self.left_scale), (self.right, self.right_scale)):
            if factor.dtype != np.int16 or scale.dtype != np.float32 or factor.shape != (*scale.shape, self.rank):
                raise UsageError("a low-rank update has int16 factors and float32 scales: use LowRank.quantise")
        if self.left.ndim not in (2, 3) or self.left.shape[:-2] != self.right.shape[:-2]:
            raise UsageError(f"factors of shapes {list(self.left.shape)} and {list(self.right.shape)} don't match")
        # The store writes the factors out after they were applied, and they must still be the same by then.
        for name, array in list(vars(self).items()):
            object.__setattr__(self, name, np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape))

    def __repr__(self) -> str:
        return f"<LowRank of rank {self.rank} for a matrix of shape {list(self.shape)}>"

    @classmethod
    def quantise(cls, left: Any, right: Any) -> "LowRank":
        """Quantise the update `left @ right.T` to int16 factors with a float32 scale for each row.

        Args:
            left: An array or torch tensor, [rows, rank] or [rows]. For a stack, [matrices, rows, rank].
            right: An array or torch tensor, [columns, rank] or [columns]. For a stack, [matrices, columns, rank].

        Returns:
            The update.

        Raises:
            UsageError: The shapes don't match, or a value isn't finite.
        """
        left_matrix, right_matrix = _convert_to_matrix(left), _convert_to_matrix(right)
        if left_matrix.ndim == right_matrix.ndim == 3 and len(left_matrix) == len(right_matrix) > 0:
            parts = (vars(part).values() for part in map(cls.quantise, left_matrix, right_matrix))
            return cls(*map(np.stack, zip(*parts, strict=True)))
        if (
            left_matrix.ndim != 2
            or right_matrix.ndim != 2
            or left_matrix.shape[1] != right_matrix.shape[1]
            or not 0 < left_matrix.shape[1] <= MAX_RANK
        ):
            shapes = f"{list(left_matrix.shape)} and {list(right_matrix.shape)}"
            raise UsageError(f"left and right must be [rows, rank] and [columns, rank], got {shapes}")
        if not (np.isfinite(left_matrix).all() and np.isfinite(right_matrix).all()):
            raise UsageError("the factors of an update must be finite")
        # A row's entries share one scale, so each pair of columns is first brought to the same norm.
        norms = np.linalg.norm(left_matrix, axis=0), np.linalg.norm(right_matrix, axis=0)
        balance = np.sqrt(
            np.divide(norms[1], norms[0], out=np.ones(left_matrix.shape[1]), where=norms[0] * norms[1] > 0)
        )
        return cls(*_quantise_rows(left_matrix * balance), *_quantise_rows(right_matrix / balance))

    @classmethod
    def from_bytes(cls, data: Buffer, shape: Sequence[int], rank: int) -> "LowRank":
        parts: list[Array] = []
        offset = 0
        for length in shape[-2:]:
            count = math.prod(shape[:-2]) * length
            parts.append(np.frombuffer(data, "<i2", count * rank, offset).reshape(*shape[:-2], length, rank))
            parts.append(np.frombuffer(data, "<f4", count, offset + 2 * count * rank).reshape(*shape[:-2], length))
            offset += count * (2 * rank + 4)
        return cls(*parts)

    def to_bytes(self) -> bytes:
        return b"".join(part.tobytes() for part in (self.left, self.left_scale, self.right, self.right_scale))

    @property
    def rank(self) -> int:
        return int(self.left.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.left.shape[:-1], self.right.shape[-2]

    @cached_property
    def matrices(self) -> "dict[int, LowRank]":
        """The updates of a stack's matrices, by index, without those that it leaves unchanged."""
        parts = zip(self.left, self.left_scale, self.right, self.right_scale, strict=True)
        return {index: LowRank(*part) for index, part in enumerate(parts) if part[1].any()}

    def apply(self, weight: Array) -> Array:
        """Return `weight`, which has `shape`, with the update added: exactly the values that the ledger would store."""
        data, dtype, shape = arrays.array_to_bytes(weight)
        return arrays.array_from_bytes(UpdatedMatrix(Bytes(data), dtype, shape, [self]).read_all(), dtype, shape)

    @property
    def _tile_height(self) -> int:
        return max(1, _TILE_SIZE // len(self.right))

    @cached_property
    def _panels(self) -> Array:
        """`right.T` in panels of columns, padded with zeros: float64, [panels, rank, width]."""
        max_width = max(_MIN_PANEL_WIDTH, _MAX_PRODUCT_SIZE // (self._tile_height * self.rank))
        panel_count = -(-len(self.right) // max_width)
        padded = np.pad(self.right, ((0, -len(self.right) % panel_count), (0, 0)))
        return np.ascontiguousarray(padded.reshape(panel_count, -1, self.rank).transpose(0, 2, 1), np.float64)

    @cached_property
    def _is_single_product(self) -> bool:
        """One product needs no sum, so float32 gives the same P, unless it is a signed zero."""
        return bool(self.rank == 1 and self.left.all() and self.right.all())

    def _iter_products(self, first_row: int, row_count: int) -> Iterator[tuple[int, Array]]:
        """Each tile of P with its offset from `first_row`. The tiles share one buffer."""
        left, height = self.left[first_row : first_row + row_count], min(self._tile_height, row_count)
        buffer = np.empty((height, len(self.right)), np.float32)
        if self._is_single_product:
            left, right = left.astype(np.float32), self.right.T.astype(np.float32)
        else:
            left, exact = left.astype(np.float64), np.empty((height, *self._panels.shape[::2]))
        for start in range(0, row_count, self._tile_height):
            tile = left[start : start + height]
            product = buffer[: len(tile)]
            if self._is_single_product:
                np.multiply(tile, right, out=product)
            else:
                np.matmul(tile, self._panels, out=exact[: len(tile)].transpose(1, 0, 2))
                product[:] = exact.reshape(height, -1)[: len(tile), : len(self.right)]
                product += np.float32(0)  # A sum of zeros may have either sign.
            yield start, product

    def update_rows(self, rows: Array, first_row: int, *, measure_rounding: bool = False) -> float:
        """Update, in place, the rows of the matrix that start at `first_row`. A stack's rows are numbered throughout.

        With `measure_rounding`, returns the sum of the squared errors of rounding to the dtype of `rows`. It isn't
        finite if a result isn't.
        """
        if self.left.ndim == 3:
            height, squared_error = self.shape[1], 0.0
            for index, step in self.matrices.items():
                start, end = max(first_row, index * height), min(first_row + len(rows), (index + 1) * height)
                if start < end:
                    part_rows = rows[start - first_row : end - first_row]
                    squared_error += step.update_rows(part_rows, start % height, measure_rounding=measure_rounding)
            return squared_error
        squared_error, scale = 0.0, self.left_scale[first_row:, None]
        buffer = np.empty_like(rows[: self._tile_height], np.float32, order="C")
        add = _add_to_bfloat16 if rows.dtype == arrays.NUMPY_DTYPES["BF16"] else _add_to_float
        for start, delta in self._iter_products(first_row, len(rows)):
            part, rounded = slice(start, start + len(delta)), buffer[: len(delta)]
            delta *= scale[part]
            delta *= self.right_scale
            add(delta, rows[part], rounded)
            if measure_rounding:
                delta -= rounded
                squares = float(np.vecdot(delta, delta).sum())
                squared_error += squares if np.isfinite(squares) else float(np.square(delta, dtype=np.float64).sum())
        return squared_error


def _add_to_float(delta: Array, rows: Array, rounded: Array) -> None:
    """Leave the float32 sum in `delta`, and its rounded values in `rows` and, as float32, in `rounded`."""
    delta += rows.astype(np.float32, copy=False)
    rows[:] = delta
    rounded[:] = rows


def _add_to_bfloat16(delta: Array, rows: Array, rounded: Array) -> None:
    """`_add_to_float` in integer operations, which are vectorized, unlike the conversions in ml_dtypes."""
    bits = rounded.view(np.uint32)
    bits[:] = rows.view(np.uint16)
    bits <<= 16
    delta += rounded
    if np.isnan(delta.max()):  # Rounding could carry a NaN's payload into its sign.
        rows[:] = delta
        rounded[:] = rows
        return
    # Adding just under half a unit, and 1 more to an odd value, rounds to the nearest even.
    np.right_shift(delta.view(np.uint32), 16, out=bits)
    bits &= 1
    bits += 0x7FFF
    bits += delta.view(np.uint32)
    bits >>= 16
    rows.view(np.uint16)[:] = bits
    bits <<= 16


def _convert_to_matrix(values: Any) -> Array:
    matrix = arrays.array_from_bytes(*arrays.array_to_bytes(values)).astype(np.float64)
    return matrix[:, None] if matrix.ndim == 1 else matrix


def _quantise_rows(factor: Array) -> tuple[Array, Array]:
    scale = (np.abs(factor).max(axis=1) / _INT16_MAX).astype(np.float32)
    scaled = np.divide(factor, scale[:, None], out=np.ones_like(factor), where=scale[:, None] > 0)
    return np.rint(scaled).clip(-_INT16_MAX, _INT16_MAX).astype(np.int16), scale


class UpdatedMatrix(Content):
    """The bytes of a matrix, or of a stack of matrices, after a series of updates."""

    def __init__(self, base: Content, dtype: str, shape: Sequence[int], steps: Sequence[LowRank]) -> None:
        if dtype not in LOW_RANK_DTYPES:
            raise UsageError(f"low-rank updates apply to {', '.join(LOW_RANK_DTYPES)} matrices, not to {dtype}")
        for step in steps:
            if step.shape != tuple(shape):
                raise UsageError(f"an update of shape {list(step.shape)} doesn't fit a matrix of shape {list(shape)}")
        self.base: Content = base
        self.dtype, self.shape, self.steps = dtype, tuple(shape), tuple(steps)
        if isinstance(base, UpdatedMatrix) and (base.dtype, base.shape) == (self.dtype, self.shape):
            self.base, self.steps = base.base, base.steps + self.steps
        self.size = base.size

    def read(self, offset: int, count: int) -> Buffer:
        row_size = self.shape[-1] * get_item_size(self.dtype)
        first_row, stop = offset // row_size, -(-(offset + count) // row_size)
        data = bytearray(self.base.read(first_row * row_size, (stop - first_row) * row_size))
        rows = arrays.array_from_bytes(data, self.dtype, (stop - first_row, self.shape[-1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for step in self.steps:
                step.update_rows(rows, first_row)
        return memoryview(data)[offset - first_row * row_size :][:count]
