"""Evaluate expressions, a few tensors at a time."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing

import numpy as np

from ledger import NUMPY_DTYPES, Array, Refused, UsageError, array_from_bytes, map_parallel, track_progress, view_bytes
from surgery.merging.backends import CPU_BACKEND, Backend
from surgery.merging.tensor_group import TensorGroup
from surgery.transplant.expressions import Computed, Expression, Sliced, Stored, Supplied

# Enough to overlap reading, arithmetic and writing. Each large tensor uses every core.
_MAX_PENDING_TENSORS = 3


def evaluate_tensors(
    expressions: Mapping[str, Expression], backend: Backend
) -> Generator[tuple[str, Array], None, None]:
    """Each name with its values, in order. Close the generator to stop its threads."""
    backend = backend.copy_with_pool()
    arrays = map_parallel(
        lambda name: evaluate_expression(expressions[name], name, backend), list(expressions), _MAX_PENDING_TENSORS
    )
    total = sum(expression.byte_count for expression in expressions.values())
    with track_progress("Computing", total, "B") as advance, closing(arrays):
        for name, expression in expressions.items():
            yield name, next(arrays)
            advance(expression.byte_count)


def evaluate_expression(expression: Expression, name: str, backend: Backend = CPU_BACKEND) -> Array:
    """`name` is the target tensor's, for error messages."""
    if expression.dtype not in NUMPY_DTYPES:
        raise UsageError(f"{name} has the packed dtype {expression.dtype}, which can only be copied")
    if isinstance(expression, Supplied):
        return array_from_bytes(expression.read(), expression.dtype, expression.shape)
    if isinstance(expression, Computed):
        operands = [evaluate_expression(operand, name, backend) for operand in expression.operands]
        try:
            return np.asarray(expression.operation.compute(expression, operands, backend))
        except FloatingPointError:
            raise Refused(
                f"{expression.operation.name} would leave values in {name} that aren't finite in {expression.dtype}"
            ) from None
    result: Array = backend.allocate_array(expression.shape, expression.dtype)
    if isinstance(expression, Stored):
        expression.donor.read_tensor(expression.name, view_bytes(result))
        return result
    assert isinstance(expression, Sliced)
    axis = expression.axis
    for operand, (take, put) in expression.index_maps.items():
        result.swapaxes(0, axis)[put] = evaluate_expression(operand, name, backend).swapaxes(0, axis)[take]
    return result


def create_zeros(expression: Expression) -> Array:
    return np.zeros(expression.shape, NUMPY_DTYPES[expression.dtype])


def map_elementwise(expression: Computed, operands: list[Array], formula: Callable[..., Array]) -> Array:
    """Apply `formula(block_index, *operand_blocks)` to flat blocks, whose size doesn't depend on the machine."""
    columns = [operand.reshape(-1, 1) for operand in operands]
    group = TensorGroup(columns, expression.dtype, CPU_BACKEND, working_dtype=expression.operands[0].dtype)

    def compute_block(rows: slice) -> Array:
        blocks = (block[:, 0] for block in group.read_inputs(rows))
        return formula(rows.start // CPU_BACKEND.block_size, *blocks)[:, None]

    return np.reshape(group.compute_result(compute_block), expression.shape)
