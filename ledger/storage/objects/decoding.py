"""The content of an encoded object, decoded a block at a time."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import zstandard

from ledger.core.numerics.lowrank import LowRank, UpdatedMatrix
from ledger.errors import IntegrityError
from ledger.storage.objects.frames import LAYOUTS, apply_differences, join_planes, parse_differences
from ledger.utils.content import BLOCK_SIZE, Buffer, Content

FrameReader = Callable[[int], Buffer]


class _DecodedBlocks(Content):
    source: str
    """Where the object is, for error messages."""

    def read(self, offset: int, count: int) -> Buffer:
        first = offset // BLOCK_SIZE
        try:
            blocks = [
                self._decode_block(index, min(BLOCK_SIZE, self.size - index * BLOCK_SIZE))
                for index in range(first, -(-(offset + count) // BLOCK_SIZE))
            ]
        except (zstandard.ZstdError, ValueError) as error:
            raise IntegrityError(f"an object in {self.source} is damaged: {error}") from None
        return memoryview(blocks[0] if len(blocks) == 1 else b"".join(blocks))[offset - first * BLOCK_SIZE :][:count]

    @abstractmethod
    def _decode_block(self, index: int, size: int) -> Buffer: ...


class DecodedPlanes(_DecodedBlocks):
    def __init__(self, read_frame: FrameReader, size: int, width: int, base: Content | None, source: str) -> None:
        self._read_frame, self.size, self._width, self._base, self.source = read_frame, size, width, base, source

    def _decode_block(self, index: int, size: int) -> Buffer:
        frame = self._read_frame(index)
        # The size is checked first, as a frame may claim any size at all.
        if zstandard.frame_content_size(frame) != size:
            raise ValueError("a frame has the wrong size")
        planes = zstandard.decompress(frame)
        if self._width == 1 and self._base is None:
            return planes
        values = join_planes(planes, self._width)
        if self._base is not None:
            values ^= np.frombuffer(self._base.read(index * BLOCK_SIZE, size), values.dtype)
        return memoryview(values).cast("B")


class DecodedDifferences(_DecodedBlocks):
    """A series of objects is decoded together, which is cheaper than one after another."""

    def __init__(self, read_frame: FrameReader, dtype: str, base: Content, source: str) -> None:
        self._layout, self.size, self.source = LAYOUTS[dtype], base.size, source
        self._base: Content = base
        self._readers: tuple[FrameReader, ...] = (read_frame,)
        if isinstance(base, DecodedDifferences) and base._layout == self._layout:
            self._base, self._readers = base._base, (*base._readers, read_frame)

    def _decode_block(self, index: int, size: int) -> Buffer:
        bits = self._layout.view_bits(self._base.read(index * BLOCK_SIZE, size))
        frames = (parse_differences(read(index), self._layout.width, len(bits)) for read in self._readers)
        return memoryview(apply_differences(self._layout, bits, frames)).cast("B")


class Prediction(Content):
    """A matrix after low-rank updates, with +0 for each value that isn't finite: processors differ in their NaNs."""

    def __init__(self, base: Content, dtype: str, shape: Sequence[int], steps: Sequence[LowRank]) -> None:
        self._matrix, self._layout, self.size = UpdatedMatrix(base, dtype, shape, steps), LAYOUTS[dtype], base.size

    def read(self, offset: int, count: int) -> Buffer:
        """`offset` and `count` are whole values."""
        bits = self._layout.view_bits(self._matrix.read(offset, count))
        bits[self._layout.get_exponents(bits) == self._layout.exponent_mask] = 0
        return memoryview(bits).cast("B")
