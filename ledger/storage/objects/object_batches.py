"""Many small objects in one file, so that a commit of 50,000 tensors doesn't create and sync 50,000 files."""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ledger.errors import IntegrityError
from ledger.utils.content import Buffer, FileRange, get_file_range, iter_small_ranges

BATCH_SUFFIX = ".batch"
_ENTRY = struct.Struct("<32sQQ")  # A digest, and its object's offset and size.


def get_sort_key(digest: str) -> int:
    return int.from_bytes(bytes.fromhex(digest[:16]), "little")


def encode_batch(objects: Iterable[tuple[str, Buffer]]) -> Iterator[Buffer]:
    """The objects back to back, an entry for each in the order of `get_sort_key`, and their count."""
    entries, offset, chunk = [], 0, bytearray()
    for digest, data in objects:
        entries.append((get_sort_key(digest), _ENTRY.pack(bytes.fromhex(digest), offset, len(data))))
        offset += len(data)
        chunk += data
        if len(chunk) >= 1 << 20:
            yield chunk
            chunk = bytearray()
    yield b"".join([chunk, *(entry for _, entry in sorted(entries)), len(entries).to_bytes(8, "little")])


class ObjectBatch:
    """Only the sort keys stay in memory: 8 bytes an object."""

    def __init__(self, path: Path) -> None:
        """Raises IntegrityError if the file's end is damaged."""
        self.path, file = path, get_file_range(path)
        count = int.from_bytes(file.read(file.size - 8, 8), "little") if file.size >= 8 else 0
        if not 0 < count * _ENTRY.size <= file.size - 8:
            raise IntegrityError(f"the index of {path} is damaged")
        self._table = file.get_range(file.size - 8 - count * _ENTRY.size, count * _ENTRY.size)
        self._keys = array("Q", self._table.read(0, self._table.size))[:: _ENTRY.size // 8]

    def _locate(self, offset: int, size: int) -> FileRange:
        is_in_bounds = offset + size <= self._table.start
        return FileRange(self.path, offset, size) if is_in_bounds else FileRange(self.path, 0, 0)

    def find_object(self, digest: str, key: int) -> FileRange | None:
        """`key` is `get_sort_key(digest)`."""
        index = bisect_left(self._keys, key)
        while index < len(self._keys) and self._keys[index] == key:
            stored, offset, size = _ENTRY.unpack(self._table.read(index * _ENTRY.size, _ENTRY.size))
            if stored.hex() == digest:
                return self._locate(offset, size)
            index += 1
        return None

    def find_objects(self, keys: Mapping[str, int]) -> dict[str, FileRange]:
        """`find_object` in bulk. `keys` maps each digest to its sort key."""
        indices = {digest: bisect_left(self._keys, key) for digest, key in keys.items()}
        entries = {
            digest: self._table.get_range(index * _ENTRY.size, _ENTRY.size)
            for digest, index in indices.items()
            if index < len(self._keys) and self._keys[index] == keys[digest]
        }
        rows = ((digest, _ENTRY.unpack(entry)) for digest, entry in iter_small_ranges(entries))
        return {digest: self._locate(offset, size) for digest, (stored, offset, size) in rows if stored.hex() == digest}

    def list_objects(self) -> dict[str, FileRange]:
        entries = _ENTRY.iter_unpack(self._table.read(0, self._table.size))
        return {digest.hex(): self._locate(offset, size) for digest, offset, size in entries}
