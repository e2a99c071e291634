"""How one byte range is encoded, in the store and in patches.

An object is a payload, a JSON description, the description's length (8 bytes) and the SHA-256 of all that (32 bytes).
"""

__lazy_modules__ = ["ledger.core.numerics.lowrank", "ledger.storage.objects.decoding", "ledger.storage.objects.frames"]

import hashlib
import itertools
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import zstandard

from ledger.core import dtypes
from ledger.core.numerics.lowrank import LowRank, UpdatedMatrix
from ledger.core.segments import Json, Segment, Tensor
from ledger.errors import IntegrityError, UsageError
from ledger.storage.objects.decoding import DecodedDifferences, DecodedPlanes, Prediction
from ledger.storage.objects.delta_chains import DeltaSize, compute_delta_cost
from ledger.storage.objects.frames import LAYOUTS, compress_differences, compress_planes, estimate_block
from ledger.utils.content import BLOCK_SIZE, SMALL_SIZE, Buffer, Content

_FOOTER_SIZE = 8 + 32
_MAX_DESCRIPTION = 1 << 26
_XOR_COST = 7
_WHOLE_BITS = {"F16": 13.7, "BF16": 10.7, "F32": 26.7}
"""The dtypes that have the `differences` codec, with the bits that a weight takes when it is stored whole."""


class Factors(NamedTuple):
    """A low-rank update as it is stored. It can be stored and exported without NumPy."""

    rank: int
    data: bytes


def compute_update_cost(ranks: Iterable[int]) -> int:
    """The work of replaying updates, in units of one rank-1 update."""
    return sum(1 + rank // 16 for rank in ranks)


def encode_planes(segment: Segment, content: Content, base: tuple[str, Content] | None = None) -> Iterator[Buffer]:
    """Compress `content`, or its XOR with `base`, by byte planes: a float's exponents compress and its tail doesn't."""
    width = dtypes.get_item_size(segment.dtype) if isinstance(segment, Tensor) and content.size > SMALL_SIZE else 1

    def compress_block(offset: int, block: Buffer) -> bytes:
        if not base and width == 1:
            return zstandard.compress(block, 1)
        return compress_planes(block, width, base[1].read(offset, len(block)) if base else None)

    description = {"codec": "planes", "size": content.size, "base": base and base[0], "width": width}
    return _append_footer(_iter_frames(segment, content, compress_block, description), description)


def encode_small(data: bytes) -> bytes:
    """`encode_planes` without a base, for 1 to `SMALL_SIZE` bytes, at a fraction of its cost."""
    frame = _get_compressor(threading.get_ident()).compress(data)
    text = b'{"codec":"planes","size":%d,"base":null,"width":1,"frames":[%d]}' % (len(data), len(frame))
    body = frame + text + len(text).to_bytes(8, "little")
    return body + hashlib.sha256(body).digest()


def decode_small(data: bytes) -> bytes | None:
    """The inverse of `encode_small`, or None if the object is damaged or of another kind."""
    frame = data[: -_FOOTER_SIZE - int.from_bytes(data[-_FOOTER_SIZE:-32], "little")]
    if b'"base":null,"width":1,' in data[len(frame) :] and hashlib.sha256(data[:-32]).digest() == data[-32:]:
        with suppress(zstandard.ZstdError):
            if 0 < zstandard.frame_content_size(frame) <= SMALL_SIZE:
                return _get_decompressor(threading.get_ident()).decompress(frame)
    return None


@lru_cache(maxsize=4)
def _get_compressor(thread_id: int) -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(1)


@lru_cache(maxsize=4)
def _get_decompressor(thread_id: int) -> zstandard.ZstdDecompressor:
    return zstandard.ZstdDecompressor()


def encode_delta(
    tensor: Tensor, content: Content, base_digest: str, base: Content, hints: Sequence[Factors] = ()
) -> Iterator[Buffer]:
    """Code `content` against the object `base_digest`. `base` is its bytes, or with `hints` their `predict_content`."""
    if tensor.dtype not in _WHOLE_BITS:
        return encode_planes(tensor, content, (base_digest, base))
    layout, counts = LAYOUTS[tensor.dtype], []

    def compress_block(offset: int, block: Buffer) -> bytes:
        old, new = layout.view_bits(base.read(offset, len(block))), layout.view_bits(block)
        frame, count = compress_differences(layout, old, new)
        counts.append(count)
        return frame

    def iter_payload() -> Iterator[bytes]:
        yield from (step.data for step in hints)
        yield from _iter_frames(tensor, content, compress_block, description)
        description["coded"] = sum(counts)

    description: Json = {"codec": "differences", "size": content.size, "base": base_digest, "dtype": tensor.dtype}
    if hints:
        description |= {"shape": tensor.shape, "ranks": [step.rank for step in hints]}
    return _append_footer(iter_payload(), description)


def predict_content(base: Content, dtype: str, shape: Sequence[int], hints: Sequence[Factors]) -> Content:
    return Prediction(base, dtype, shape, [LowRank.from_bytes(data, shape, rank) for rank, data in hints])


def estimate_delta(tensor: Tensor, content: Content, base: Content) -> DeltaSize:
    """What `encode_delta` would give, judged by a sample from the middle."""
    if tensor.dtype not in _WHOLE_BITS:
        return DeltaSize(_XOR_COST, 1)
    layout, count = LAYOUTS[tensor.dtype], min(tensor.size, BLOCK_SIZE // 4)
    old, new = (layout.view_bits(side.read((tensor.size - count) // 8 * 4, count)) for side in (base, content))
    estimate = estimate_block(layout, old, new)
    return DeltaSize(compute_delta_cost(estimate.coded_share), estimate.changed_share / 2)


def _iter_frames(
    segment: Segment, content: Content, compress_block: Callable[[int, Buffer], bytes], description: Json
) -> Iterator[bytes]:
    """Content outside a spool is hashed as it is read, and the object is completed only if it has the right digest."""

    def encode_frame(offset: int, count: int) -> tuple[Buffer, bytes]:
        block = content.read(offset, count)
        return block, compress_block(offset, block)

    hasher, description["frames"] = hashlib.sha256(), []
    for block, frame in content.map_blocks(encode_frame):
        hasher.update(b"" if content.is_private else block)
        description["frames"].append(len(frame))
        yield frame
    if not content.is_private and hasher.hexdigest() != segment.sha256:
        raise IntegrityError(f"{segment} changed while it was being read")


def encode_updates(base: Tensor, steps: Sequence[Factors]) -> Iterator[Buffer]:
    description = {"codec": "updates", "size": base.size, "base": base.sha256, "dtype": base.dtype, "shape": base.shape}
    return _append_footer((step.data for step in steps), description | {"ranks": [step.rank for step in steps]})


def _append_footer(payload: Iterable[bytes], description: Json) -> Iterator[Buffer]:
    """`description` is read after `payload`, which may complete it."""
    hasher = hashlib.sha256()
    for chunk in payload:
        hasher.update(chunk)
        yield chunk
    text = json.dumps(description, separators=(",", ":")).encode()
    tail = text + len(text).to_bytes(8, "little")
    hasher.update(tail)
    yield tail + hasher.digest()


@dataclass(frozen=True)
class EncodedObject:
    """An object whose description is well formed. Only the digest of its content says that it is the right one."""

    file: Content
    size: int
    base: str | None
    description: Json
    source: str
    """Where the object is, for error messages."""
    offsets: list[int]
    """Where each update and each frame starts in the payload, and where the last one ends."""

    @classmethod
    def parse(cls, file: Content, source: str) -> "EncodedObject":
        end = file.size - _FOOTER_SIZE
        length = int.from_bytes(file.read(end, 8), "little") if end >= 0 else 0
        try:
            is_in_bounds = length <= min(end, _MAX_DESCRIPTION)
            description = json.loads(bytes(file.read(end - length, length)) if is_in_bounds else b"")
            offsets = [0, *itertools.accumulate(_get_part_lengths(description))]
        except (ValueError, LookupError, RecursionError):
            offsets = []
        if not offsets or offsets[-1] != end - length:
            raise IntegrityError(f"an object in {source} is damaged")
        return cls(file, description["size"], description["base"], description, source, offsets)

    @property
    def ranks(self) -> list[int]:
        return [] if self.description["codec"] == "planes" else self.description.get("ranks", [])

    @property
    def cost(self) -> int:
        if self.description["codec"] == "planes":
            return _XOR_COST if self.base else 0
        cost = compute_update_cost(self.ranks)
        if self.description["codec"] == "differences":
            coded_size = self.description["coded"] * dtypes.get_item_size(self.description["dtype"])
            cost += compute_delta_cost(coded_size / max(self.size, 1))
        return cost

    def measure_delta(self, dtype: str) -> DeltaSize:
        whole_size = self.size * _WHOLE_BITS.get(dtype, dtypes.count_bits(dtype)) / dtypes.count_bits(dtype)
        return DeltaSize(self.cost, self.file.size / whole_size)

    def is_intact(self) -> bool:
        """Whether it is still as it was written, which is far cheaper to learn than its content's digest."""
        return (
            self.file.get_range(0, self.file.size - 32).compute_digest()
            == self.file.read(self.file.size - 32, 32).hex()
        )

    def read_part(self, index: int) -> Buffer:
        return self.file.read(self.offsets[index], self.offsets[index + 1] - self.offsets[index])

    def list_factors(self) -> list[Factors]:
        return [Factors(rank, bytes(self.read_part(index))) for index, rank in enumerate(self.ranks)]

    def is_update_of(self, tensor: Tensor) -> bool:
        """Whether this starts with a series of updates to a matrix of that tensor's dtype and shape."""
        return bool(self.ranks) and (self.description["dtype"], tuple(self.description["shape"])) == tensor.value[:2]

    def decode(self, base: Content | None) -> Content:
        fields = self.description
        if self.base is not None and (base is None or base.size != self.size):
            raise IntegrityError(f"an object in {self.source} doesn't fit its base")
        if fields["codec"] == "planes":
            return DecodedPlanes(self.read_part, self.size, fields["width"], base if self.base else None, self.source)

        assert base is not None
        try:
            if fields["codec"] == "updates":
                steps = [LowRank.from_bytes(data, fields["shape"], rank) for rank, data in self.list_factors()]
                return UpdatedMatrix(base, fields["dtype"], fields["shape"], steps)
            if self.ranks:
                base = predict_content(base, fields["dtype"], fields["shape"], self.list_factors())
        except UsageError as error:
            raise IntegrityError(f"an object in {self.source} is damaged: {error}") from None
        first = len(self.ranks)
        return DecodedDifferences(lambda index: self.read_part(first + index), fields["dtype"], base, self.source)


def _get_part_lengths(description: Json) -> list[int]:
    match description:
        case {"codec": "planes", "base": str() | None, "width": int(width)} if width in (1, 2, 4, 8):
            return _get_frame_lengths(description, width)
        case {"codec": "updates", "base": str()}:
            return _get_update_lengths(description)
        case {"codec": "differences", "base": str(), "dtype": str(dtype), "coded": int(coded)} if dtype in _WHOLE_BITS:
            frames = _get_frame_lengths(description, dtypes.get_item_size(dtype))
            if 0 <= coded <= description["size"]:
                return (_get_update_lengths(description) if "ranks" in description else []) + frames
    raise ValueError


def _are_positive(*values: object) -> bool:
    return all(type(value) is int and value > 0 for value in values)


def _get_frame_lengths(description: Json, width: int) -> list[int]:
    match description:
        case {"size": int(size), "frames": list(frames)} if size >= 0 and size % width == 0:
            is_consistent = len(frames) == -(-size // BLOCK_SIZE) and _are_positive(*frames)
            if is_consistent and max(frames, default=0) <= 2 * BLOCK_SIZE:
                return frames
    raise ValueError


def _get_update_lengths(description: Json) -> list[int]:
    match description:
        case {"size": int(size), "dtype": str(dtype), "shape": [*stack, rows, columns], "ranks": list(ranks)} if (
            len(stack) <= 1
        ):
            shape = *stack, rows, columns
            if _are_positive(*shape, *ranks) and dtypes.count_bits(dtype, shape) == 8 * size:
                return [math.prod(stack) * (rows + columns) * (2 * rank + 4) for rank in ranks]
    raise ValueError
