"""Conversions between float32 and GGUF's tensor types, and the test that a tensor was quantised from given values."""

import gguf
import numpy as np
import torch
from torch import Tensor

from ledger import BLOCK_DTYPES, Array, count_bits
from surgery.runtime.tensors import get_torch_dtype

FLOAT_DTYPES = ("F32", "F16", "BF16")
# The `gguf` package can't write K-quants or I-quants.
_WRITABLE_DTYPES = (*FLOAT_DTYPES, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_PRECISION_STEPS = ("Q4_0", "Q5_0", "Q8_0")
# These round several values together, to a point of a lattice. The other types round each value by itself.
_LATTICE_PREFIXES = ("IQ1", "IQ2", "IQ3")
# No type has more than one scale in this many consecutive values.
_GROUP_LENGTH = 16
_GROUPS_PER_TILE = 4096
# A type of b bits a value has a relative error under this factor times 2^-b, even with an outlier in every block.
_ERROR_FACTOR, _MAX_ERROR = 6, 0.9


def quantise_values(values: Tensor, dtype: str) -> bytes:
    with np.errstate(all="ignore"):  # The gate refuses values that overflow.
        return gguf.quantize(values.contiguous().numpy(), gguf.GGMLQuantizationType[dtype]).tobytes()


def dequantise_bytes(data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Raises NotImplementedError or KeyError if the `gguf` package can't decode `dtype`."""
    with np.errstate(all="ignore"):
        rows = np.frombuffer(data, np.uint8).reshape(-1, count_bits(dtype, shape[-1:]) // 8)
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype])
    return torch.from_numpy(np.require(values, np.float32, "W")).reshape(shape)


def list_precisions(base_dtype: str, stored_dtype: str, row_length: int) -> list[str]:
    """The types to try for a changed tensor: from the base file's, or the next writable one, to a lossless one."""
    lossless = stored_dtype if stored_dtype in FLOAT_DTYPES and base_dtype != "F32" else "F32"
    higher = [
        dtype
        for dtype in _PRECISION_STEPS
        if _count_value_bits(dtype) > _count_value_bits(base_dtype) and row_length % BLOCK_DTYPES[dtype].length == 0
    ]
    return list(dict.fromkeys([base_dtype] * (base_dtype in _WRITABLE_DTYPES) + higher + [lossless]))


def is_rounded_from(original: Tensor, rounded: Tensor, dtype: str) -> bool:
    """Whether storing `original` as `dtype` can give `rounded`. Both are float32, of one shape.

    A bound on the error alone would accept a fine-tune, which is often nearer to its base than 4-bit rounding is. But
    whatever scale a quantiser picks, with or without an importance matrix, rounding never reverses the order of two
    values that share it, and a change far smaller than a step does.
    """
    if dtype in FLOAT_DTYPES:
        # A file is often converted to 16 bits first.
        candidates = (original.to(get_torch_dtype(first)).to(get_torch_dtype(dtype)) for first in FLOAT_DTYPES)
        return any(torch.equal(candidate.float(), rounded) for candidate in candidates)
    max_error = min(_MAX_ERROR, _ERROR_FACTOR * 2 ** -_count_value_bits(dtype))
    if not torch.dist(original, rounded) <= max_error * original.norm():
        return False
    return dtype.startswith(_LATTICE_PREFIXES) or _keeps_order(original.numpy(), rounded.numpy())


def _keeps_order(original: Array, rounded: Array) -> bool:
    groups = [values.reshape(-1, _GROUP_LENGTH) for values in (original, rounded)]
    for start in range(0, len(groups[0]), _GROUPS_PER_TILE):
        x, y = (values[start : start + _GROUPS_PER_TILE].T.copy() for values in groups)  # [group length, groups]
        if any(((x[index] - x[:index]) * (y[index] - y[:index])).min() < 0 for index in range(1, _GROUP_LENGTH)):
            return False
    return True


def _count_value_bits(dtype: str) -> float:
    return count_bits(dtype, (256,)) / 256
