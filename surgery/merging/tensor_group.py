"""The same tensor from several models, processed a block of rows at a time so that temporaries stay in the cache."""

__lazy_modules__ = ["ml_dtypes", "numpy"]

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import ml_dtypes
import numpy as np

from surgery.merging.backends import Backend, DeviceArray

_SIGNIFICAND_BITS = {"BF16": 8, "F16": 11, "F32": 24, "F64": 53}


def add_blocks(blocks: Iterable[DeviceArray]) -> DeviceArray:
    """The sum, in order. It is accumulated in the first block, which must be a temporary."""
    iterator = iter(blocks)
    total = next(iterator)
    for block in iterator:
        total += block
    return total


@dataclass(frozen=True)
class TensorGroup:
    """A method's inputs. A row is a vector along the last axis, and a block is `[rows, row_length]`.

    Attributes:
        arrays: NumPy arrays of one shape, in their stored dtypes. The base is first, if there is one.
        dtype: The stored dtype of the result.
        working_dtype: The stored dtype whose rounding decides ranks and signs. Arithmetic is in float32 or float64.
        seed: The entropy of `draw_uniform`.
    """

    arrays: Sequence[Any]
    dtype: str
    backend: Backend
    has_base: bool = False
    working_dtype: str = "F32"
    seed: Sequence[int] = ()

    @property
    def xp(self) -> Any:
        return self.backend.xp

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arrays[0].shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_length(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def model_count(self) -> int:
        """The number of inputs other than the base."""
        return len(self.arrays) - self.has_base

    @cached_property
    def float_type(self) -> Any:
        return self.xp.float64 if "F64" in (self.dtype, self.working_dtype) else self.xp.float32

    @cached_property
    def _matrices(self) -> list[DeviceArray]:
        return [self.backend.from_numpy(array.reshape(-1, self.row_length)) for array in self.arrays]

    def apply_along_axis(self, axis: int, merge: Callable[["TensorGroup"], Any]) -> Any:
        """`merge` of the group whose rows are the vectors along `axis`."""
        if len(self.shape) < 2 or axis in (-1, len(self.shape) - 1):
            return merge(self)
        arrays = [np.ascontiguousarray(array.swapaxes(axis, -1)) for array in self.arrays]
        return merge(replace(self, arrays=arrays)).swapaxes(axis, -1)

    # Blocks. `rows` is a slice, or for elementwise work a pair of index arrays.

    def map_blocks[R](self, function: Callable[[slice], R]) -> list[R]:
        """`function(rows)` for every block, in parallel."""
        row_count, step = len(self._matrices[0]), max(1, self.backend.block_size // self.row_length)
        blocks = [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
        return self.backend.map(function, blocks)

    def read_input(self, index: int, rows: Any) -> DeviceArray:
        """A block of one input, which may be a view of it."""
        return self.backend.convert(self._matrices[index][rows], self.float_type)

    def read_inputs(self, rows: Any) -> list[DeviceArray]:
        return [self.read_input(index, rows) for index in range(len(self.arrays))]

    def read_offsets(self, rows: Any) -> list[DeviceArray]:
        """Each model minus the base, or the models themselves if there is no base."""
        blocks = self.read_inputs(rows)
        return [block - blocks[0] for block in blocks[1:]] if self.has_base else blocks

    def round_to_working_dtype(self, block: DeviceArray) -> DeviceArray:
        """Round to the significand of a 16-bit `working_dtype`, by Veltkamp's splitting. The exponent is unbounded."""
        if self.working_dtype not in ("BF16", "F16"):
            return block
        dropped_bits = _SIGNIFICAND_BITS[f"F{8 * block.itemsize}"] - _SIGNIFICAND_BITS[self.working_dtype]
        scaled = block * (2.0**dropped_bits + 1)
        scaled -= scaled - block
        return scaled

    def draw_uniform(self, model: int, rows: slice) -> DeviceArray:
        """Random integers below 65,536, which depend on `seed`, `model` and the value's index alone."""
        start, stop = rows.start * self.row_length, rows.stop * self.row_length
        generator = np.random.PCG64([*self.seed, model]).advance(start // 4)
        draws = generator.random_raw((stop + 3) // 4 - start // 4).view(np.uint16)[start % 4 :][: stop - start]
        return self.backend.convert(self.backend.from_numpy(draws.reshape(-1, self.row_length)), self.float_type)

    def sum_block(self, block: DeviceArray) -> float:
        return float(block.sum(dtype=self.xp.float64))

    # Whole tensors

    def create_mask(self) -> DeviceArray:
        """All false, `[rows, row_length]`."""
        return self.xp.zeros(self._matrices[0].shape, dtype=self.xp.bool, device=self.backend.device)

    def compute_result(self, compute_block: Callable[[slice], DeviceArray]) -> Any:
        """The NumPy array of `compute_block(rows)`, in `dtype`. Raises `FloatingPointError` for a new inf or NaN."""
        result = self.backend.allocate_array(self.shape, self.dtype)
        if not self.size:
            return result
        matrix, limit = result.reshape(-1, self.row_length), float(ml_dtypes.finfo(result.dtype).max)

        def store_block(rows: slice) -> None:
            block = compute_block(rows)
            self.backend.store(matrix[rows], block)
            if not (float(block.max()) <= limit and float(block.min()) >= -limit):
                # An attention mask may hold infinities on purpose, and keeps them.
                stored, first = matrix[rows].astype(np.float64), self.backend.to_numpy(self.read_input(0, rows))
                if not (np.isfinite(stored) | (stored == first)).all():
                    raise FloatingPointError

        self.map_blocks(store_block)
        return result

    def compute_gram(self, by_row: bool = False) -> Any:
        """The inner products of `read_offsets`, in float64: `[models, models]`, or with `by_row` one for each row."""

        def compute_block(rows: slice) -> Any:
            blocks = [self.backend.convert(block, self.xp.float64) for block in self.read_offsets(rows)]
            gram = np.empty((len(blocks[0]), len(blocks), len(blocks)))
            for first, second in combinations_with_replacement(range(len(blocks)), 2):
                products = self.xp.linalg.vecdot(blocks[first], blocks[second])
                gram[:, first, second] = gram[:, second, first] = self.backend.to_numpy(products)
            return gram if by_row else gram.sum(0, keepdims=True)

        grams = np.concatenate(self.map_blocks(compute_block))
        if not np.isfinite(grams).all():
            raise FloatingPointError
        return grams if by_row else grams.sum(0)

    def combine_offsets(self, coefficients: Any) -> Any:
        """The base, if any, plus a weighted sum of `read_offsets`. `coefficients` is `[models]` or `[rows, models]`."""
        table = self.backend.convert(self.backend.from_numpy(np.array(coefficients, float, ndmin=2)), self.float_type)

        def compute_block(rows: slice) -> DeviceArray:
            blocks, weights = self.read_inputs(rows), table[rows].T[:, :, None] if len(table) > 1 else table[0].tolist()
            offsets = (block - blocks[0] for block in blocks[1:]) if self.has_base else blocks
            total = add_blocks(offset * weight for offset, weight in zip(offsets, weights, strict=True))
            return add_blocks([total, blocks[0]]) if self.has_base else total

        return self.compute_result(compute_block)
