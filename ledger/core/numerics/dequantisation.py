"""The values of GGUF's block-quantised tensors, as the `gguf` package decodes them."""

__lazy_modules__ = ["gguf", "numpy"]

from dataclasses import replace

import gguf
import numpy as np

from ledger.core.dtypes import BLOCK_DTYPES
from ledger.core.segments import Tensor
from ledger.utils.content import Buffer, Content

DEQUANTISABLE_DTYPES = BLOCK_DTYPES.keys() - {"Q1_0"}


class _DequantisedContent(Content):
    """The float32 bytes of a quantised tensor's values."""

    def __init__(self, content: Content, dtype: str) -> None:
        self._content, self._type, self._block = content, gguf.GGMLQuantizationType[dtype], BLOCK_DTYPES[dtype]
        self.size = content.size // self._block.size * self._block.length * 4

    def read(self, offset: int, count: int) -> Buffer:
        if not count:
            return b""
        first_block, skipped_size = divmod(offset, 4 * self._block.length)
        block_count = -(-(skipped_size + count) // (4 * self._block.length))
        data = self._content.read(first_block * self._block.size, block_count * self._block.size)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(np.frombuffer(data, np.uint8), self._type)
        return values.reshape(-1).view(np.uint8)[skipped_size : skipped_size + count].data


def dequantise_tensor(tensor: Tensor, content: Content) -> tuple[Tensor, Content]:
    """A quantised tensor as an `F32` one, which is decoded as it is read. Any other tensor is returned as it is."""
    if tensor.dtype not in DEQUANTISABLE_DTYPES:
        return tensor, content
    return replace(tensor, dtype="F32"), _DequantisedContent(content, tensor.dtype)
