"""The coding of one block of values: as byte planes, or as differences from a base. docs/format.md defines both.

A float is mapped to an integer in the order of its value, so a small change is a small difference. Its size in those
units depends on the base's exponent, so the differences are sorted by it, and the entropy coder sees runs of one scale.
A small step changes few values of a large exponent. Those are listed by position, and the rest cost no time.
"""

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from ledger.core.numerics.arrays import Array
from ledger.utils.content import Buffer

# Planes of floats hold few repeats and it is the entropy coder that shrinks them, so matches are barely looked for.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_HEADER = struct.Struct("<HI")  # The exponent limit, and the number of outliers.
_ALL_EXPONENTS = 256
_MIN_DENSITY = 1 / 8  # Where fewer values change, their positions are smaller than the zeros between them.
_SAMPLE_COUNT = 8192
_TABLE_SPAN = 1 << 15  # The number of sorted differences that share an entropy table.

# Freeing one large block raises glibc's thresholds for returning memory to the kernel. Without that, each block's
# temporary arrays are mapped anew, and the page faults take longer than the coding.
np.empty(24 << 20, np.uint8)


class FloatLayout(NamedTuple):
    width: int
    mantissa_bits: int
    exponent_mask: int

    def view_bits(self, data: Buffer) -> Array:
        return np.frombuffer(data, f"<u{self.width}")

    def get_exponents(self, bits: Array) -> Array:
        exponents = (bits >> self.mantissa_bits).astype(np.uint8)
        return exponents if self.exponent_mask == 255 else exponents & self.exponent_mask


LAYOUTS = {"F16": FloatLayout(2, 10, 31), "BF16": FloatLayout(2, 7, 255), "F32": FloatLayout(4, 23, 255)}


class DifferenceFrame(NamedTuple):
    limit: int
    differences: Array
    """Zigzag-coded, for the values whose exponent in the base is below `limit`, in the order of that exponent."""
    positions: Array
    """The indices of the other values that changed."""
    outliers: Array
    """Their differences."""


def _split_planes(values: Array) -> Array:
    planes = np.empty((values.itemsize, len(values)), np.uint8)
    for plane in range(values.itemsize):  # Shifts are vectorised, where a strided copy goes byte by byte.
        np.right_shift(values, 8 * plane, out=planes[plane], casting="unsafe")
    return planes


def join_planes(data: Buffer, width: int) -> Array:
    planes = np.frombuffer(data, np.uint8).reshape(width, -1)
    values = planes[-1].astype(f"<u{width}")
    for plane in planes[-2::-1]:
        values <<= 8
        values |= plane
    return values


def compress_planes(block: Buffer, width: int, base: Buffer | None) -> bytes:
    values = np.frombuffer(block, f"<u{width}")
    if base is not None:
        values = values ^ np.frombuffer(base, values.dtype)
    return zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress(_split_planes(values).data)


def _toggle_order(bits: Array) -> Array:
    """Between a float's bits and a signed integer in the order of its value. It is its own inverse."""
    signed = bits.view(f"<i{bits.itemsize}")
    result: Array = signed >> (8 * bits.itemsize - 1)
    result &= (1 << 8 * bits.itemsize - 1) - 1
    result ^= signed
    return result


def _subtract(new: Array, old: Array) -> Array:
    difference = _toggle_order(new)
    difference -= _toggle_order(old)
    signs = difference >> (8 * old.itemsize - 1)
    difference <<= 1
    difference ^= signs
    return difference.view(old.dtype)


def _add(old: Array, zigzag: Array) -> Array:
    total = _toggle_order(old).view(old.dtype)
    total += (zigzag >> 1) ^ -(zigzag & 1)
    return _toggle_order(total).view(old.dtype)


class BlockEstimate(NamedTuple):
    limit: int
    coded_share: float
    changed_share: float


def estimate_block(layout: FloatLayout, old: Array, new: Array) -> BlockEstimate:
    """Choose the exponent limit from a sample."""
    stride = len(old) // _SAMPLE_COUNT | 1
    exponents, changed = layout.get_exponents(old[::stride]), old[::stride] != new[::stride]
    gains = np.bincount(exponents, changed - _MIN_DENSITY).cumsum()
    limit = int(gains.argmax()) + 1 if gains.max() > 0 else 0
    share = np.count_nonzero(changed | (exponents < limit)) / len(changed)
    changed_share = np.count_nonzero(changed) / len(changed)
    return BlockEstimate(*((limit, share) if share < 0.5 else (_ALL_EXPONENTS, 1.0)), float(changed_share))


def compress_differences(layout: FloatLayout, old: Array, new: Array) -> tuple[bytes, int]:
    """The frame that turns the bits `old` into `new`, and the number of values that it codes."""
    limit = estimate_block(layout, old, new).limit
    positions = np.empty(0, np.intp)
    if limit == _ALL_EXPONENTS:
        differences = _subtract(new, old).take(np.argsort(layout.get_exponents(old), kind="stable"))
    elif limit == 0:
        differences, positions = old[:0], np.flatnonzero(old != new)
    else:
        exponents = layout.get_exponents(old)
        is_sorted = exponents < limit
        selected, positions = np.flatnonzero(is_sorted), np.flatnonzero((old != new) > is_sorted)
        selected = selected.take(np.argsort(exponents.take(selected), kind="stable"))
        differences = _subtract(new.take(selected), old.take(selected))
    sections = [differences]
    if len(positions):
        sections += [np.diff(positions, prepend=0).astype("<u4"), _subtract(new.take(positions), old.take(positions))]
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj(sum(s.nbytes for s in sections))
    chunks = [_HEADER.pack(limit, len(positions))]
    for plane in (plane for section in sections for plane in _split_planes(section)):
        for start in range(0, len(plane), _TABLE_SPAN):
            chunks.append(compressor.compress(plane[start : start + _TABLE_SPAN].data))
            if len(plane) > 64:
                chunks.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*chunks, compressor.flush()]), len(differences) + len(positions)


def parse_differences(frame: Buffer, width: int, count: int) -> DifferenceFrame:
    """Decompress the frame of a block of `count` values. Raises ValueError or ZstdError if it is malformed."""
    if len(frame) < _HEADER.size:
        raise ValueError("a frame has no header")
    (limit, outlier_count), body = _HEADER.unpack_from(frame), memoryview(frame)[_HEADER.size :]
    # The size is checked first, as a frame may claim any size at all.
    sorted_size = zstandard.frame_content_size(body) - outlier_count * (4 + width)
    if sorted_size < 0 or sorted_size % width or sorted_size // width + outlier_count > count:
        raise ValueError("a frame has the wrong size")
    data, gaps_end = memoryview(zstandard.decompress(body)), sorted_size + 4 * outlier_count
    positions = join_planes(data[sorted_size:gaps_end], 4).cumsum(dtype=np.intp)
    if outlier_count and positions[-1] >= count:
        raise ValueError("a position lies outside its block")
    return DifferenceFrame(
        limit, join_planes(data[:sorted_size], width), positions, join_planes(data[gaps_end:], width)
    )


def apply_differences(layout: FloatLayout, bits: Array, frames: Iterable[DifferenceFrame]) -> Array:
    """Return `bits` after each of `frames`. Raises ValueError if one doesn't fit."""
    for is_dense, group in itertools.groupby(frames, lambda frame: frame.limit >= _ALL_EXPONENTS):
        if not is_dense:
            bits = _apply_sparse(layout, bits, list(group))
            continue
        for frame in group:
            if len(frame.differences) != len(bits):
                raise ValueError("a frame doesn't fit its base")
            zigzag = np.empty_like(bits)
            zigzag[np.argsort(layout.get_exponents(bits), kind="stable")] = frame.differences
            bits = _add(bits, zigzag)
    return bits


def _apply_sparse(layout: FloatLayout, bits: Array, frames: Sequence[DifferenceFrame]) -> Array:
    """No frame touches a value that none of them lists or has a limit above, so the block is searched only once."""
    is_touched = layout.get_exponents(bits) < max(frame.limit for frame in frames)
    for frame in frames:
        is_touched[frame.positions] = True
    touched = np.flatnonzero(is_touched)
    values = bits.take(touched)
    for frame in frames:
        exponents = layout.get_exponents(values)
        selected = np.flatnonzero(exponents < frame.limit)
        if len(selected) != len(frame.differences):
            raise ValueError("a frame doesn't fit its base")
        order = selected.take(np.argsort(exponents.take(selected), kind="stable"))
        indices = np.concatenate([order, touched.searchsorted(frame.positions)])
        values[indices] = _add(values.take(indices), np.concatenate([frame.differences, frame.outliers]))
    result = bits.copy()
    result[touched] = values
    return result
