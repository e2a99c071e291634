"""Applies a low-rank update in one pass over the old bytes, which also hashes both sides and measures the drift."""

import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ledger.core.dtypes import get_item_size
from ledger.core.numerics.arrays import array_from_bytes
from ledger.core.numerics.drift import TileSums, measure_tiles, summarize_tiles
from ledger.core.numerics.lowrank import LowRank
from ledger.core.segments import Json, Tensor
from ledger.utils.content import BLOCK_SIZE, CORE_COUNT, READ_ERRORS, Buffer, Content, FileRange, map_parallel, write_at
from ledger.utils.fingerprints import FingerprintingHasher


class SpooledUpdate(NamedTuple):
    sha256: str
    fingerprints: dict[str, bytes]
    """Of the old and the new bytes, by digest."""
    drift: Json
    squared_error: float
    """The sum of the squared errors of rounding to the dtype."""


def spool_update(tensor: Tensor, base: Content, update: LowRank, target: FileRange) -> SpooledUpdate | None:
    """Write `base` plus `update` to `target`, in a spool. Returns None if `base` isn't the bytes of `tensor`."""
    assert isinstance(target.file, int)
    row_size = tensor.shape[-1] * get_item_size(tensor.dtype)
    row_count, step = math.prod(tensor.shape[:-1]), max(1, BLOCK_SIZE // max(row_size, 1))

    def update_block(first_row: int) -> tuple[Buffer, Buffer, float, list[TileSums]]:
        count = min(step, row_count - first_row)
        new = bytearray(old := base.read(first_row * row_size, count * row_size))
        with np.errstate(over="ignore", invalid="ignore"):
            rows = array_from_bytes(new, tensor.dtype, (count, tensor.shape[-1]))
            error = update.update_rows(rows, first_row, measure_rounding=True)
        return old, new, error, measure_tiles(tensor, old, new)

    old_hasher, new_hasher = FingerprintingHasher(), FingerprintingHasher()
    offset, squared_error, tiles = target.start, 0.0, []
    first_rows = range(0, row_count if row_size else 0, step)
    try:
        with closing(map_parallel(update_block, first_rows, 2 * CORE_COUNT)) as blocks:
            for old, new, error, block_tiles in blocks:
                old_hasher.update(old)
                new_hasher.update(new)
                write_at(target.file, new, offset)
                offset, squared_error = offset + len(new), squared_error + error
                tiles += block_tiles
    except READ_ERRORS:
        return None
    (old_digest, old_fingerprint), (new_digest, new_fingerprint) = old_hasher.finalize(), new_hasher.finalize()
    if old_digest != tensor.sha256:
        return None
    fingerprints = {old_digest: old_fingerprint, new_digest: new_fingerprint}
    return SpooledUpdate(new_digest, fingerprints, summarize_tiles(tiles), squared_error)
