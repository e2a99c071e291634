"""Encodes the objects that a remote lacks, and uploads them as packs.

The same objects give the same chunks, which are named by their digest, so a repeated push skips those that arrived.
"""

import hashlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ledger.core.segments import Segment
from ledger.errors import IntegrityError
from ledger.remotes.manifests import CHUNK_SIZE, MAX_DELTA_DEPTH, Chunk, Pack, PackedObject, RemoteIndex
from ledger.remotes.transport import CHUNKS, TRANSFER_COUNT, Transport
from ledger.storage.objects.codecs import EncodedObject, encode_planes
from ledger.storage.resolver import ContentResolver
from ledger.utils.content import Buffer, Content, map_parallel, map_with_progress
from ledger.utils.progress import track_progress


class Upload(NamedTuple):
    segment: Segment
    source: EncodedObject | Content
    """An object to send as it is stored, or verified bytes to encode whole."""

    @property
    def base(self) -> str | None:
        return self.source.base if isinstance(self.source, EncodedObject) else None

    @property
    def size(self) -> int:
        return self.source.file.size if isinstance(self.source, EncodedObject) else self.source.size

    def iter_encoded(self) -> Iterator[Buffer]:
        if isinstance(self.source, EncodedObject):
            return self.source.file.iter_blocks()
        return encode_planes(self.segment, self.source)


def plan_uploads(resolver: ContentResolver, segments: Mapping[str, Segment], index: RemoteIndex) -> dict[str, Upload]:
    """An upload for each of `segments` that has an intact copy here, by digest, with bases before their dependents.

    A delta is sent as it is only if its base is on the remote or among `segments`, so no other bytes leave the store.
    """

    def find_source(segment: Segment) -> EncodedObject | Content | None:
        with suppress(IntegrityError, FileNotFoundError):
            if (file := resolver.store.open_object(segment.sha256)) is not None:
                encoded = EncodedObject.parse(file, "the store")
                if encoded.size == segment.size and encoded.is_intact():
                    return encoded
        return resolver.find_verified(segment)

    sources = map_with_progress("Checking", find_source, list(segments.values()), lambda segment: segment.size)
    pending = dict(zip(segments, sources, strict=True))
    uploads: dict[str, Upload] = {}
    depths: dict[str, int] = {}

    def add_upload(digest: str, recursion_depth: int = 0) -> None:
        source, depth = pending.pop(digest), 0
        if isinstance(source, EncodedObject) and (base := source.base) is not None:
            if base in pending and recursion_depth < MAX_DELTA_DEPTH:
                add_upload(base, recursion_depth + 1)
            depth = 1 + (index.objects[base].depth if base in index.objects else depths.get(base, MAX_DELTA_DEPTH))
            if depth > MAX_DELTA_DEPTH:
                source, depth = resolver.find_verified(segments[digest]), 0
        if source is not None:
            uploads[digest], depths[digest] = Upload(segments[digest], source), depth

    for digest in segments:
        if digest in pending:
            add_upload(digest)
    return uploads


def _group_uploads(uploads: Iterable[Upload]) -> Iterator[list[Upload]]:
    """Small objects share a pack, and so a request. A large one has a pack of its own."""
    group: list[Upload] = []
    size = 0
    for upload in uploads:
        if group and size + upload.size > CHUNK_SIZE:
            yield group
            group, size = [], 0
        group.append(upload)
        size += upload.size
    if group:
        yield group


class PackUploader:
    def __init__(self, transport: Transport, index: RemoteIndex) -> None:
        self._transport, self._chunk_sizes = transport, dict(index.chunk_sizes)
        self._lock = threading.Lock()
        self.sent_bytes = 0

    def upload_packs(self, *categories: Iterable[Upload]) -> list[Pack]:
        """Upload in parallel. Objects of different `categories` never share a chunk."""
        groups = [group for uploads in categories for group in _group_uploads(uploads)]
        sizes = [sum(upload.size for upload in group) for group in groups]
        packs = []
        with track_progress("Uploading", sum(sizes), "B") as advance:
            results = map_parallel(self._upload_pack, groups, worker_count=TRANSFER_COUNT)
            for pack, size in zip(results, sizes, strict=True):
                packs.append(pack)
                advance(size)
        return packs

    def _upload_pack(self, uploads: Sequence[Upload]) -> Pack:
        pack = Pack([], [])
        parts: list[memoryview] = []
        free_bytes = CHUNK_SIZE
        for upload in uploads:
            size = 0
            for block in upload.iter_encoded():
                view = memoryview(block)
                size += len(view)
                while len(view) >= free_bytes:
                    pack.chunks.append(self._upload_chunk(b"".join([*parts, view[:free_bytes]])))
                    view, parts, free_bytes = view[free_bytes:], [], CHUNK_SIZE
                parts.append(view)
                free_bytes -= len(view)
            pack.objects.append(PackedObject(upload.segment.sha256, size, upload.base))
        if free_bytes < CHUNK_SIZE:
            pack.chunks.append(self._upload_chunk(b"".join(parts)))
        return pack

    def _upload_chunk(self, data: bytes) -> Chunk:
        chunk = Chunk(hashlib.sha256(data).hexdigest(), len(data))
        with self._lock:
            is_missing = self._chunk_sizes.get(chunk.digest) != chunk.size
            self._chunk_sizes[chunk.digest] = chunk.size
            self.sent_bytes += chunk.size * is_missing
        if is_missing:
            self._transport.write_file(f"{CHUNKS}/{chunk.digest}", data)
        return chunk
