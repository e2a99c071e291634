"""One stored tensor's new values, as a function of its old values and the adapter's tensors.

Every product of factors goes through `ledger.LowRank`, whose arithmetic gives the same bytes on every machine.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

import ledger
from ledger import Array, Json, LowRank, Refused, Source

_BLOCK_SIZE = 1 << 19  # Values.

Operand = Array | Source
"""A tensor in memory, or one that is read a block at a time."""
OperandGetter = Callable[[str], Operand]


class Product(msgspec.Struct, frozen=True, omit_defaults=True):
    """The update `scaling * B @ A`, with A as [experts * rank, in] and B as [out, rank * experts]."""

    a: str
    b: str
    scaling: float
    is_transposed: bool = False
    expert_count: int = 1
    expert: int | None = None
    """The one expert that the stored tensor holds, from `first_row` of its matrix. By default it holds all."""
    first_row: int = 0
    magnitude: str | None = None
    """DoRA's norm for each output feature."""


class Addend(msgspec.Struct, frozen=True):
    """The update `scaling * tensor`."""

    tensor: str
    scaling: float


class Rows(msgspec.Struct, frozen=True):
    """New values for the rows at `indices`."""

    tensor: str
    indices: tuple[int, ...]


class TensorUpdate(msgspec.Struct, frozen=True, omit_defaults=True):
    """The steps that lead from the model's tensor `base` to the result, in the order of the fields.

    `replacement` and the steps name tensors of the adapter. `scale` multiplies the whole change.
    """

    base: str
    dtype: str
    shape: tuple[int, ...]
    scale: float = 1.0
    replacement: str | None = None
    rows: tuple[Rows, ...] = ()
    addends: tuple[Addend, ...] = ()
    products: tuple[Product, ...] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the adapter's tensors that the update reads."""
        names = [self.replacement, *(step.tensor for step in self.rows), *(step.tensor for step in self.addends)]
        names += [name for product in self.products for name in (product.a, product.b, product.magnitude)]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def settings(self) -> Json:
        """The update as JSON values, for `apply_update`."""
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    @property
    def is_low_rank(self) -> bool:
        """Whether the update is one matrix's factors, which the store can keep instead of the new bytes."""
        return (
            len(self.shape) == 2
            and len(self.products) == 1
            and not (self.replacement or self.rows or self.addends or self.products[0].magnitude)
        )


class Rounding(NamedTuple):
    """Sums of squares: of the intended change, and of the error in rounding the result to the stored dtype."""

    change: float
    error: float


def apply_update(settings: Json, base: Array, *adapter_arrays: Array) -> Array:
    """Compute a tensor's merged values.

    Args:
        settings: `TensorUpdate.settings`.
        base: The model's tensor `TensorUpdate.base`.
        adapter_arrays: The adapter's tensors, in the order of `TensorUpdate.inputs`.

    Returns:
        The values in the stored dtype: the same bytes as `merge_adapter` writes.

    Raises:
        Refused: A result isn't finite.
    """
    update = msgspec.convert(settings, TensorUpdate)
    return compute_values(update, base, dict(zip(update.inputs, adapter_arrays, strict=True)).__getitem__)[0]


def build_factors(update: TensorUpdate, get_operand: OperandGetter) -> tuple[list[LowRank], float]:
    """The steps of a low-rank `update`, and the sum of squares of their product."""
    left, right = _select_factors(update.products[0], 0, update.shape[0], get_operand)
    left *= update.scale
    return _quantize_factors(left, right, update.dtype), float(np.vdot(left.T @ left, right.T @ right))


def compute_values(update: TensorUpdate, base: Operand, get_operand: OperandGetter) -> tuple[Array, Rounding]:
    """The new values, computed in float32 a block of rows at a time. Raises `Refused` unless they are finite."""
    output = np.empty(update.shape, ledger.NUMPY_DTYPES[update.dtype])
    flat_output, base_size = output.reshape(-1), math.prod(_get_shape(base))
    change = error = 0.0
    with np.errstate(all="ignore"):
        for offset, block in _iter_blocks(update, base, get_operand):
            values = block.reshape(-1)
            # Added rows have no old values to scale a change from.
            original = _read_float32(base, min(offset, base_size), min(offset + len(values), base_size))
            difference = values[: len(original)] - original
            if update.scale != 1 and not update.is_low_rank:
                difference *= np.float32(update.scale)
                values[: len(original)] = original + difference
            rounded = flat_output[offset : offset + len(values)]
            rounded[:] = values
            change += _sum_squares(difference)
            error += _sum_squares(rounded.astype(np.float32) - values)
    if not math.isfinite(error):
        raise Refused(f"the adapter would leave values in {update.base} that aren't finite in {update.dtype}")
    return output, Rounding(change, error)


def _iter_blocks(update: TensorUpdate, base: Operand, get_operand: OperandGetter) -> Iterator[tuple[int, Array]]:
    """Each block of the result, float32 [rows, columns], with its offset in values."""
    is_stack = len(update.shape) == 3 and any(product.expert_count > 1 for product in update.products)
    matrix_count, shape = (update.shape[0], update.shape[1:]) if is_stack else (1, update.shape or (1,))
    source = get_operand(update.replacement) if update.replacement else base
    for index in range(matrix_count):
        yield from _Matrix(update, source, get_operand, index, (shape[0], math.prod(shape[1:]))).iter_blocks()


class _Matrix:
    """A tensor viewed as a matrix, or the matrix at `index` of a stack of experts."""

    def __init__(
        self, update: TensorUpdate, source: Operand, get_operand: OperandGetter, index: int, shape: tuple[int, int]
    ) -> None:
        self._update, self._source, self._get_operand, self._shape = update, source, get_operand, shape
        self._offset = index * math.prod(shape)
        self._steps: list[Callable[[Array, int], object]] = []
        for product in update.products:
            if update.is_low_rank:
                factors = build_factors(update, get_operand)[0]
            else:
                factors = _quantize_factors(*_select_factors(product, index, shape[0], get_operand), update.dtype)
            self._steps += [step.update_rows for step in factors]
            if product.magnitude:
                magnitude = _read_float32(get_operand(product.magnitude))
                self._steps.append(self._build_normalization(magnitude, product.is_transposed))

    def iter_blocks(self) -> Iterator[tuple[int, Array]]:
        row_count, column_count = self._shape
        block_rows = max(1, _BLOCK_SIZE // max(1, column_count))
        for first_row in range(0, row_count, block_rows):
            stop_row = min(first_row + block_rows, row_count)
            start, stop = (self._offset + row * column_count for row in (first_row, stop_row))
            block = _read_float32(self._source, start, stop).reshape(stop_row - first_row, column_count)
            for rows in self._update.rows:
                indices = np.array(rows.indices)
                in_block = (first_row <= indices) & (indices < stop_row)
                if in_block.any():
                    values = _read_float32(self._get_operand(rows.tensor)).reshape(len(indices), column_count)
                    block[indices[in_block] - first_row] = values[in_block]
            for addend in self._update.addends:
                values = _read_float32(self._get_operand(addend.tensor), start, stop)
                block += values.reshape(block.shape) * np.float32(addend.scaling)
            for step in self._steps:
                step(block, first_row)
            yield start, block

    def _build_normalization(self, magnitude: Array, is_transposed: bool) -> Callable[[Array, int], None]:
        """DoRA's step, which gives each output feature the norm `magnitude`."""

        def normalize_rows(block: Array, first_row: int) -> None:
            norms = np.sqrt(np.square(block, dtype=np.float64).sum(axis=1))
            block *= (magnitude[first_row : first_row + len(block)] / norms).astype(np.float32)[:, None]

        if not is_transposed:
            return normalize_rows
        # Output features are columns, whose norms take a pass through the steps so far.
        squares = sum(np.square(block, dtype=np.float64).sum(axis=0) for _, block in self.iter_blocks())
        multipliers = (magnitude / np.sqrt(squares)).astype(np.float32)

        def normalize_columns(block: Array, first_row: int) -> None:
            block *= multipliers

        return normalize_columns


def _select_factors(product: Product, index: int, row_count: int, get_operand: OperandGetter) -> tuple[Array, Array]:
    """Float64 [rows, rank] and [columns, rank], whose product is the update of one stored matrix."""
    a, b = get_operand(product.a), get_operand(product.b)
    expert = index if product.expert is None else product.expert
    a_size = math.prod(_get_shape(a)) // product.expert_count
    rank = _get_shape(a)[0] // product.expert_count
    inputs = _read_values(a, expert * a_size, (expert + 1) * a_size).reshape(rank, -1).T.astype(np.float64)
    outputs = _read_values(b).reshape(-1, rank, product.expert_count)[:, :, expert].astype(np.float64)
    for name, factor in ((product.a, inputs), (product.b, outputs)):
        if not np.isfinite(factor).all():
            raise Refused(f"the adapter's tensor {name} has values that aren't finite")
    left, right = (inputs, outputs) if product.is_transposed else (outputs, inputs)
    return left[product.first_row : product.first_row + row_count] * product.scaling, right


def _quantize_factors(left: Array, right: Array, dtype: str) -> list[LowRank]:
    """16-bit factors are finer than a 16-bit weight. A float32 weight needs a second step for their remainders."""
    first = LowRank.quantise(left, right)
    if dtype != "F32":
        return [first]
    coarse_left, coarse_right = dequantize_factors(first)
    # For any c, L R' = Lq Rq' + (L - Lq c) R' + Lq (R c - Rq)'. Both remainders are small if c is the scalar that
    # `quantise` moved between each pair of columns.
    squares = (coarse_left * coarse_left).sum(axis=0)
    balance = np.divide((left * coarse_left).sum(axis=0), squares, out=np.zeros(len(squares)), where=squares > 0)
    left_remainder, right_remainder = left - coarse_left * balance, right * balance - coarse_right
    return [first, LowRank.quantise(np.hstack([left_remainder, coarse_left]), np.hstack([right, right_remainder]))]


def dequantize_factors(step: LowRank) -> tuple[Array, Array]:
    """Float64 [rows, rank] and [columns, rank]."""
    left_scale, right_scale = step.left_scale.astype(np.float64), step.right_scale.astype(np.float64)
    return step.left * left_scale[:, None], step.right * right_scale[:, None]


def _get_shape(operand: Operand) -> Sequence[int]:
    return operand.tensor.shape if isinstance(operand, Source) else operand.shape


def _read_values(operand: Operand, start: int = 0, stop: int | None = None) -> Array:
    """A flat range of values in their stored dtype."""
    if not isinstance(operand, Source):
        return operand.reshape(-1)[start:stop]
    dtype = ledger.NUMPY_DTYPES[operand.tensor.dtype]
    count = (math.prod(operand.tensor.shape) if stop is None else stop) - start
    return np.frombuffer(operand.content.read(start * dtype.itemsize, count * dtype.itemsize), dtype)


def _read_float32(operand: Operand, start: int = 0, stop: int | None = None) -> Array:
    return _read_values(operand, start, stop).astype(np.float32)


def _sum_squares(values: Array) -> float:
    return float(np.einsum("i,i", values, values))  # A BLAS dot product would start threads of its own.
