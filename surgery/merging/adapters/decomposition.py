"""Truncated singular value decompositions, of a matrix or of a product of factors."""

import numpy as np
import scipy.linalg

from ledger import Array

Factors = tuple[Array, Array]
"""[rows, rank] and [columns, rank], for the matrix `left @ right.T`."""

_NEGLIGIBLE_RATIO = 1e-6  # Of the largest singular value. Float32 factors wouldn't keep a smaller one.
_BLOCK_SIZE = 1 << 22  # Values.


def compress_factors(left: Array, right: Array, max_rank: int | None) -> Factors:
    """The same product in its numerical rank, or its best approximation in `max_rank`."""
    (left_basis, left_core), (right_basis, right_core) = np.linalg.qr(left), np.linalg.qr(right)
    u, singular_values, vt = np.linalg.svd(left_core @ right_core.T, full_matrices=False)
    rank = np.count_nonzero(singular_values[:max_rank] > _NEGLIGIBLE_RATIO * singular_values.max(initial=0))
    roots = np.sqrt(singular_values[:rank])  # Equal norms keep both factors in range if they are cast to float16.
    return left_basis @ (u[:, :rank] * roots), right_basis @ (vt[:rank].T * roots)


def decompose_matrix(matrix: Array, max_rank: int) -> Factors:
    """The best approximation of `matrix` in `max_rank`, from the eigenvectors of its smaller Gram matrix."""
    if matrix.shape[0] < matrix.shape[1]:
        return decompose_matrix(matrix.T, max_rank)[::-1]
    size, blocks = matrix.shape[1], _split_rows(matrix)
    gram = np.zeros((size, size))
    for block in blocks:
        exact = block.astype(np.float64)
        gram += exact.T @ exact
    _, basis = scipy.linalg.eigh(gram, subset_by_index=(max(0, size - max_rank), size - 1), overwrite_a=True)
    return compress_factors(np.vstack([block @ basis for block in blocks]), basis, max_rank)


def measure_error(matrix: Array, factors: Factors) -> tuple[float, float]:
    """The sums of squares of `matrix`, and of what `factors` leave of it."""
    total = error = 0.0
    first_row, (left, right) = 0, factors
    for block in _split_rows(matrix):
        exact = block.astype(np.float64)
        total += float(np.vdot(exact, exact))
        exact -= left[first_row : first_row + len(block)] @ right.T
        error += float(np.vdot(exact, exact))
        first_row += len(block)
    return total, error


def _split_rows(matrix: Array) -> list[Array]:
    return np.array_split(matrix, min(len(matrix), 1 + matrix.size // _BLOCK_SIZE))
