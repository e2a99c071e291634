"""The object store in a tracked directory, with a file for each object or batch of small ones."""

import itertools
import json
import os
import secrets
import stat
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from ledger.core.segments import DIGEST_PATTERN, compute_sha256
from ledger.errors import IntegrityError
from ledger.storage.layout import MODES, OBJECTS, PACKS, locate_store
from ledger.storage.objects.codecs import decode_small, encode_small
from ledger.storage.objects.object_batches import BATCH_SUFFIX, ObjectBatch, encode_batch, get_sort_key
from ledger.storage.objects.object_store import ObjectStore
from ledger.utils.content import (
    SMALL_SIZE,
    Buffer,
    Bytes,
    Content,
    FileRange,
    get_file_range,
    iter_small_ranges,
    read_small_verified,
)
from ledger.utils.documents import decode_json
from ledger.utils.durable import copy_file, create_file, get_common_mode, replace_atomically, sync_paths, write_file

_MAX_BATCHED_OBJECT = 1 << 15
_MAX_BATCH_SIZE = 1 << 25


class LocalObjectStore(ObjectStore):
    def __init__(self, directory: Path, root: Path | None = None) -> None:
        super().__init__()
        self.root = root or locate_store(directory)
        self.objects, self.packs = self.root / OBJECTS, self.root / PACKS
        self._pending: dict[str, bytes] | None = None
        self._pending_size, self._lock = 0, threading.Lock()
        self._recent_batch: ObjectBatch | None = None

    def open_object(self, digest: str) -> Content | None:
        """A file of its own takes precedence, which is how an object in a batch is replaced."""
        if os.path.isfile(f"{self.objects}/{digest}"):
            return get_file_range(self.objects / digest)
        if self._pending and (data := self._pending.get(digest)):
            return Bytes(data)
        file = self._find_batched(digest)
        return file and Bytes(file.read(0, file.size))

    def _find_batched(self, digest: str) -> FileRange | None:
        if not self.batches or not DIGEST_PATTERN.fullmatch(digest):
            return None
        key = get_sort_key(digest)
        for batch in (self._recent_batch or self.batches[-1], *self.batches):  # Neighbours were written together.
            if file := batch.find_object(digest, key):
                self._recent_batch = batch
                return file
        return None

    @cached_property
    def batches(self) -> list[ObjectBatch]:
        batches = []
        for path in sorted(self.packs.glob(f"*{BATCH_SUFFIX}")):
            with suppress(IntegrityError):  # What it held is reported as missing, by name.
                batches.append(ObjectBatch(path))
        return batches

    def _locate_batched(self, digests: Iterable[str]) -> dict[str, FileRange]:
        keys, found = {digest: get_sort_key(digest) for digest in digests} if self.batches else {}, {}
        for batch in sorted(self.batches, key=lambda batch: batch is not self._recent_batch):
            if files := batch.find_objects(keys):
                found.update(files)
                keys, self._recent_batch = {digest: key for digest, key in keys.items() if digest not in files}, batch
        return found

    @cached_property
    def _initial_loose_digests(self) -> set[str]:
        return self.list_loose_digests()

    def read_small(self, digests: Collection[str]) -> dict[str, bytes]:
        """The verified bytes of those small `digests` that are intact in a pack or a batch, read in bulk."""
        digests = set(digests) - self._initial_loose_digests
        batched = self._locate_batched(digests)
        found = read_small_verified({d: part for d in digests - batched.keys() for part in self.iter_packed(d)})
        for digest, encoded in iter_small_ranges(batched, 2 * SMALL_SIZE):
            if (data := decode_small(encoded)) is not None and compute_sha256(data) == digest:
                found[digest] = data
        return found

    def add_small(self, contents: Mapping[str, bytes]) -> set[str]:
        """Batch those verified, small `contents` that the store doesn't list, and return their digests."""
        new = {
            digest for digest in contents if digest not in self._packed and digest not in self._initial_loose_digests
        }
        new -= self._locate_batched(new).keys()
        self.batch_small_objects()
        for digest in new:
            self._add_pending(digest, encode_small(contents[digest]))
        return new

    def batch_small_objects(self) -> None:
        """From now on, small new objects share files. They are lost unless `flush` is called."""
        if self._pending is None:
            self._pending = {}

    def write_object(self, digest: str, chunks: Iterable[Buffer]) -> None:
        chunks, first = iter(chunks), b""
        if self._pending is not None and (digest in self._pending or self.open_object(digest) is None):
            while len(first) <= _MAX_BATCHED_OBJECT and (chunk := next(chunks, None)) is not None:
                first += chunk
            if len(first) <= _MAX_BATCHED_OBJECT:
                return self._add_pending(digest, first)
        return write_file(self.objects / digest, itertools.chain([first], chunks), batched=True)

    def _add_pending(self, digest: str, data: bytes) -> None:
        with self._lock:
            assert self._pending is not None
            self._pending[digest] = data
            self._pending_size += len(data)
            if self._pending_size >= _MAX_BATCH_SIZE:
                self._write_pending()

    def _write_pending(self) -> None:
        if self._pending:
            self.add_batch(self._pending.items())
            self._pending, self._pending_size = {}, 0

    def add_batch(self, objects: Iterable[tuple[str, Buffer]]) -> None:
        batches, path = self.batches, self.packs / f"{secrets.token_hex(16)}{BATCH_SUFFIX}"
        write_file(path, encode_batch(objects))
        batches.append(ObjectBatch(path))

    def list_loose_digests(self) -> set[str]:
        return set(filter(DIGEST_PATTERN.fullmatch, os.listdir(self.objects) if self.objects.is_dir() else ()))

    def list_digests(self) -> set[str]:
        batched = (batch.list_objects() for batch in self.batches)
        return self.list_loose_digests().union(self._pending or (), self._packed, *batched)

    def flush(self) -> None:
        with self._lock:
            self._write_pending()
        sync_paths(self.objects)  # Each file was synced when it was written.

    def contains(self, digest: str) -> bool:
        """Whether `digest` is in `list_digests()`, without listing the objects."""
        if digest in self._packed or digest in (self._pending or ()):
            return True
        return self._find_batched(digest) is not None or os.path.isfile(f"{self.objects}/{digest}")

    def restrict_access(self, files: Iterable[Path]) -> None:
        """Whoever can't read one of these files is kept out of the store, which is about to hold their bytes."""
        readable, mode = get_common_mode(files), stat.S_IMODE(self.root.stat().st_mode)
        denied_bits = (0 if readable & 0o040 else 0o070) | (0 if readable & 0o004 else 0o007)
        if mode & denied_bits:
            self.root.chmod(mode & ~denied_bits)

    def read_modes(self) -> dict[str, int]:
        """The permissions that each removed path last had. Records don't hold them."""
        with suppress(FileNotFoundError, ValueError):
            modes = decode_json((self.root / MODES).read_bytes(), dict[str, int])
            return {path: mode & 0o777 for path, mode in modes.items()}
        return {}

    def save_modes(self, files: Mapping[str, Path]) -> None:
        """Keep the permissions of `files`, which are about to be removed, for when a rollback brings them back."""
        if modes := {path: stat.S_IMODE(file.stat().st_mode) for path, file in files.items() if file.is_file()}:
            write_file(self.root / MODES, [json.dumps(self.read_modes() | modes).encode()])

    @cached_property
    def pack_indexes(self) -> dict[Path, dict[str, list[int]]]:
        """Each pack, with the start and size of each digest in it."""
        indexes = {}
        for index in sorted(self.packs.glob("*.json")):
            if (pack := index.with_suffix(".pack")).is_file():
                with suppress(ValueError):  # What a damaged index listed is reported as missing, by name.
                    indexes[pack] = json.loads(index.read_bytes())
        return {pack: ranges for pack, ranges in indexes.items() if isinstance(ranges, dict)}

    @cached_property
    def _packed(self) -> dict[str, list[Path]]:
        """The packs that list each digest."""
        packed: dict[str, list[Path]] = {}
        for pack, ranges in self.pack_indexes.items():
            for digest in ranges:
                packed.setdefault(digest, []).append(pack)
        return packed

    def iter_packed(self, digest: str) -> Iterator[FileRange]:
        for pack in self._packed.get(digest, ()):
            match self.pack_indexes[pack][digest]:
                case [int(start), int(size)] if min(start, size) >= 0 and start + size < 2**62:
                    yield FileRange(pack, start, size)

    def add_pack(self, file: Path, ranges: Mapping[str, tuple[int, int]]) -> None:
        """Keep a copy of `file`, which holds each digest at a (start, size)."""
        with self._create_pack(ranges) as partial:
            copy_file(file, partial, bypass_cache=True)

    def add_partial_pack(self, contents: Mapping[str, Content]) -> None:
        """Keep plain copies of `contents`, by digest, back to back."""
        starts = itertools.accumulate((content.size for content in contents.values()), initial=0)
        ranges = {digest: (next(starts), content.size) for digest, content in contents.items()}
        with self._create_pack(ranges) as partial, create_file(partial) as fd:
            for digest, content in contents.items():
                content.copy_to(fd, ranges[digest][0])

    @contextmanager
    def _create_pack(self, ranges: Mapping[str, tuple[int, int]]) -> Iterator[Path]:
        pack, packed = self.packs / f"{secrets.token_hex(16)}.pack", self._packed
        with replace_atomically(pack) as partial:
            yield partial
            # The index goes first, so a pack without one has lost it, and is never taken for a leftover.
            write_file(pack.with_suffix(".json"), [json.dumps(ranges, separators=(",", ":")).encode()])
        self.pack_indexes[pack] = {digest: list(byte_range) for digest, byte_range in ranges.items()}
        for digest in ranges:
            packed.setdefault(digest, []).append(pack)
