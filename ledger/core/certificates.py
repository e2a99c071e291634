"""Certificates: claims that a tensor's bytes are other tensors' bytes, which the ledger checks before it signs them.

A certificate is a list of parts. Each takes slices of a source along one axis and writes them at indices of the target.
It holds if every index is filled exactly once, no slice is used twice, and the bytes are equal.
"""

__lazy_modules__ = ["ledger.core.numerics.arrays", "numpy"]

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ledger.core.dtypes import BLOCK_DTYPES, count_bits
from ledger.core.numerics.arrays import Array
from ledger.core.segments import Json, Tensor
from ledger.errors import ProvenanceError
from ledger.utils.content import BLOCK_SIZE, Buffer, Content

_WINDOW_SIZE = 16 * BLOCK_SIZE


@dataclass(frozen=True)
class Source:
    """A tensor to take bytes from. `Ledger.source` gives one from a revision, and `Donor.source` from elsewhere."""

    tensor: Tensor
    content: Content = field(repr=False)
    origin: int | str
    """A revision of the ledger being changed, or the name of another model."""


@dataclass(frozen=True)
class Part:
    """Slices of one source, and their indices in the target."""

    source: Source
    take: Sequence[int] | None = None
    """Indices in the source. By default all, in order."""
    put: Sequence[int] | None = None
    """Their indices in the target. By default those that follow the slices of the parts before."""


def _serialize_source(tensor: Tensor, origin: int | str) -> Json:
    origin_field = {"revision": origin} if isinstance(origin, int) else {"origin": origin}
    return origin_field | {"file": tensor.file, "name": tensor.name} | tensor.to_json()


def build_copy_certificate(tensor: Tensor, origin: int | str) -> Json:
    """The certificate of a tensor that has the dtype, shape and digest of `tensor`."""
    return {"axis": None, "parts": [{"source": _serialize_source(tensor, origin), "take": None, "put": None}]}


def list_certificate_sources(certificate: Json) -> list[tuple[Tensor, int | str]]:
    sources = [part["source"] for part in certificate["parts"]]
    return [(Tensor.from_json(s["file"], s["name"], s), s.get("revision", s.get("origin"))) for s in sources]


class Assembly(Content):
    """The bytes that some parts make up. It can only be built from a map that is one-to-one."""

    def __init__(self, parts: Sequence[Part], axis: int | None = None) -> None:
        if not parts:
            raise ProvenanceError("a certificate needs at least one source")
        first = parts[0].source.tensor
        self.parts, self.axis, self.dtype, self.shape = tuple(parts), axis, first.dtype, first.shape
        self._index_maps: list[tuple[list[int], list[int]]] = []
        if axis is None:
            if len(parts) > 1 or parts[0].take is not None or parts[0].put is not None:
                raise ProvenanceError("taking slices, or several sources, needs an axis")
        else:
            self._check_compatible(axis)
            self._index_maps = _build_index_maps(parts, axis)
            self.shape = (*first.shape[:axis], sum(len(take) for take, _ in self._index_maps), *first.shape[axis + 1 :])
        self.size = count_bits(self.dtype, self.shape) // 8

    def _check_compatible(self, axis: int) -> None:
        def get_other_dimensions(shape: tuple[int, ...]) -> tuple[object, ...]:
            return len(shape), shape[:axis], shape[axis + 1 :]

        if not 0 <= axis < len(self.shape):
            raise ProvenanceError(f"{self.parts[0].source.tensor} has no axis {axis}")
        splits_blocks = self.dtype in BLOCK_DTYPES and axis == len(self.shape) - 1
        if splits_blocks or count_bits(self.dtype, self.shape[axis + 1 :]) % 8:
            raise ProvenanceError(f"slices of {self.dtype} along axis {axis} aren't whole bytes")
        for part in self.parts:
            tensor = part.source.tensor
            if tensor.dtype != self.dtype:
                raise ProvenanceError(f"{tensor} is {tensor.dtype} beside {self.dtype}: a cast isn't a copy")
            if get_other_dimensions(tensor.shape) != get_other_dimensions(self.shape):
                raise ProvenanceError(f"{tensor} has shape {list(tensor.shape)}, which doesn't fit {list(self.shape)}")

    @classmethod
    def from_json(cls, certificate: Json, sources: Sequence[Source]) -> "Assembly":
        pairs = zip(sources, certificate["parts"], strict=True)
        return cls([Part(source, part["take"], part["put"]) for source, part in pairs], certificate["axis"])

    def to_json(self) -> Json:
        if self.axis is None:
            return build_copy_certificate(self.parts[0].source.tensor, self.parts[0].source.origin)
        parts = [
            {
                "source": _serialize_source(part.source.tensor, part.source.origin),
                "take": None if part.take is None else take,
                "put": None if part.put is None else put,
            }
            for part, (take, put) in zip(self.parts, self._index_maps, strict=True)
        ]
        return {"axis": self.axis, "parts": parts}

    def iter_blocks(self) -> Iterator[Buffer]:
        # Slices along the outermost axis may come from anywhere in a source, so each read passes over all of it.
        if self.axis is None or math.prod(self.shape[: self.axis]) != 1:
            return super().iter_blocks()
        return (
            self.read(offset, min(_WINDOW_SIZE, self.size - offset)) for offset in range(0, self.size, _WINDOW_SIZE)
        )

    def read(self, offset: int, count: int) -> Buffer:
        if self.axis is None:
            return self.parts[0].source.content.read(offset, count)

        axis = self.axis
        slice_size = count_bits(self.dtype, self.shape[axis + 1 :]) // 8
        # The unit that is built whole: one slice if the axis is outermost, or else one run of slices along it.
        outermost = math.prod(self.shape[:axis]) == 1
        unit_size = slice_size if outermost else slice_size * self.shape[axis]
        first, stop = offset // unit_size, -(-(offset + count) // unit_size)
        slice_dtype = f"u{slice_size}" if slice_size in (1, 2, 4, 8) else f"V{slice_size}"
        output = np.empty((stop - first, unit_size // slice_size), slice_dtype)
        for part, (take, put) in zip(self.parts, self._index_arrays, strict=True):
            content, length = part.source.content, part.source.tensor.shape[axis]
            if outermost:
                in_range = (first <= put) & (put < stop)
                take, put, step = take[in_range], put[in_range] - first, max(1, BLOCK_SIZE // unit_size)
                for start in (np.unique(take // step) * step).tolist():
                    selection = slice(*np.searchsorted(take, [start, start + step]))
                    block = np.frombuffer(
                        content.read(start * unit_size, min(step, length - start) * unit_size), slice_dtype
                    )
                    output[put[selection], 0] = block[take[selection] - start]
            else:
                runs = content.read(first * length * slice_size, len(output) * length * slice_size)
                output[:, put] = np.frombuffer(runs, slice_dtype).reshape(len(output), length).take(take, 1)
        return output.reshape(-1).view(np.uint8).data[offset - first * unit_size :][:count]

    @cached_property
    def _index_arrays(self) -> list[tuple[Array, Array]]:
        """The maps, each in the order of its source."""

        pairs = ((np.array(take, np.intp), np.array(put, np.intp)) for take, put in self._index_maps)
        return [(np.sort(take), put[np.argsort(take)]) for take, put in pairs]

    def check(self, tensor: Tensor) -> None:
        """Refuse unless `tensor` is exactly these bytes. The sources' own digests are the caller's to check."""
        self.check_spec(tensor)
        if self.axis is not None and tensor.sha256 != self.compute_digest():
            raise ProvenanceError(f"{tensor} drifts from the sources that its certificate names")

    def check_spec(self, tensor: Tensor) -> None:
        """All that can be checked without the sources' bytes."""
        if tensor.dtype != self.dtype:
            raise ProvenanceError(f"{tensor} is {tensor.dtype} and its source is {self.dtype}: a cast isn't a copy")
        if tensor.shape != self.shape:
            raise ProvenanceError(f"{tensor} has shape {list(tensor.shape)}, and its sources give {list(self.shape)}")
        if self.axis is None and tensor.sha256 != self.parts[0].source.tensor.sha256:
            raise ProvenanceError(f"{tensor} drifts from the source that its certificate names")


def _build_index_maps(parts: Sequence[Part], axis: int) -> list[tuple[list[int], list[int]]]:
    maps: list[tuple[list[int], list[int]]] = []
    used: set[tuple[object, int]] = set()
    count = 0
    for part in parts:
        tensor = part.source.tensor
        take = list(map(operator.index, range(tensor.shape[axis]) if part.take is None else part.take))
        put = list(map(operator.index, range(count, count + len(take)) if part.put is None else part.put))
        if len(put) != len(take) or not all(0 <= index < tensor.shape[axis] for index in take):
            raise ProvenanceError(
                f"the map takes slices that {tensor} doesn't have, or `take` and `put` differ in length"
            )
        count += len(take)
        identity = part.source.origin, tensor
        used.update((identity, index) for index in take)
        if len(used) != count:
            raise ProvenanceError(f"the map isn't one-to-one: it uses a slice of {tensor} twice")
        maps.append((take, put))
    if sorted(index for _, put in maps for index in put) != list(range(count)):
        raise ProvenanceError("the map isn't one-to-one: it must fill each index in the target exactly once")
    return maps
