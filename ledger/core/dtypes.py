"""The element types of the safetensors and GGUF formats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Stored name: bits an element, and the name that NumPy (with ml_dtypes) and torch both use. Packed types have none.
DTYPES: dict[str, tuple[int, str | None]] = {
    "F4": (4, None),
    "F6_E2M3": (6, None),
    "F6_E3M2": (6, None),
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "I16": (16, "int16"),
    "U16": (16, "uint16"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "I32": (32, "int32"),
    "U32": (32, "uint32"),
    "F32": (32, "float32"),
    "C64": (64, "complex64"),
    "F64": (64, "float64"),
    "I64": (64, "int64"),
    "U64": (64, "uint64"),
}


class Block(NamedTuple):
    """`length` consecutive values of a row, which are stored together in `size` bytes."""

    length: int
    size: int


# GGUF's quantised types.
BLOCK_DTYPES = {
    "Q4_0": Block(32, 18),
    "Q4_1": Block(32, 20),
    "Q5_0": Block(32, 22),
    "Q5_1": Block(32, 24),
    "Q8_0": Block(32, 34),
    "Q1_0": Block(128, 18),
    "Q2_K": Block(256, 84),
    "Q3_K": Block(256, 110),
    "Q4_K": Block(256, 144),
    "Q5_K": Block(256, 176),
    "Q6_K": Block(256, 210),
    "IQ1_S": Block(256, 50),
    "IQ1_M": Block(256, 56),
    "IQ2_XXS": Block(256, 66),
    "IQ2_XS": Block(256, 74),
    "IQ2_S": Block(256, 82),
    "IQ3_XXS": Block(256, 98),
    "IQ3_S": Block(256, 110),
    "IQ4_NL": Block(32, 18),
    "IQ4_XS": Block(256, 136),
    "TQ1_0": Block(256, 54),
    "TQ2_0": Block(256, 66),
    "MXFP4": Block(32, 17),
    "NVFP4": Block(64, 36),
}
ALL_DTYPES = DTYPES.keys() | BLOCK_DTYPES.keys()


def count_bits(dtype: str, shape: Sequence[int] = ()) -> int:
    """Return the size in bits of a tensor with the stored `dtype` and `shape`."""
    if block := BLOCK_DTYPES.get(dtype):
        return 8 * block.size * math.prod(shape) // block.length
    return DTYPES[dtype][0] * math.prod(shape)


def get_item_size(dtype: str) -> int:
    """Bytes an element, or 1 where elements are packed."""
    return max(1, count_bits(dtype) // 8)
