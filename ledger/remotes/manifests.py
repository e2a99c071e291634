"""What a remote holds, by its own unsigned account. docs/remotes.md has the format.

Each push uploads chunks and then creates the next manifest, which is its commit. Nothing is ever rewritten.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypedDict

import msgspec

from ledger.core.signed import FORMAT, require_known_format
from ledger.errors import IntegrityError, Refused
from ledger.remotes.transport import CHUNKS, MANIFESTS, TRANSFER_COUNT, Transport
from ledger.storage.objects.object_store import MAX_REPLAY_COST
from ledger.utils.content import map_parallel
from ledger.utils.documents import decode_json

CHUNK_SIZE = 1 << 23
MAX_CHUNK_SIZE = 1 << 26
MAX_INDEX_SIZE = 1 << 30
"""Of all manifests together."""
MAX_RECORD_SIZE = 1 << 28
MAX_ATTACHMENT_SIZE = 1 << 30
MAX_DELTA_DEPTH = MAX_REPLAY_COST

_Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Chunk(NamedTuple):
    digest: _Digest
    size: Annotated[int, msgspec.Meta(gt=0, le=MAX_CHUNK_SIZE)]


class PackedObject(NamedTuple):
    digest: _Digest
    size: Annotated[int, msgspec.Meta(gt=0)]
    """Of its encoding."""
    base: _Digest | None


class RecordEntry(NamedTuple):
    digest: _Digest
    signature: str


@dataclass(frozen=True, eq=False)
class Pack:
    """Encoded objects back to back, cut into chunks."""

    chunks: list[Chunk]
    objects: list[PackedObject]


class _Version(TypedDict):
    format: int


@dataclass(frozen=True)
class _Manifest:
    format: int
    id: str
    """Random, so that two racing pushes never write the same bytes."""
    records: list[RecordEntry]
    packs: list[Pack]


class RemoteObject(NamedTuple):
    digest: str
    size: int
    base: str | None
    pack: Pack
    offset: int
    depth: int
    """The number of bases below it."""


@dataclass
class RemoteIndex:
    manifest_count: int = 0
    size: int = 0
    """Of the manifests."""
    records: list[RecordEntry] = field(default_factory=list)
    objects: dict[str, RemoteObject] = field(default_factory=dict)
    """Those whose chunks and bases are all present."""
    chunk_sizes: dict[str, int | None] = field(default_factory=dict)
    """Every uploaded chunk, also those of a push that was interrupted."""

    def add_pack(self, pack: Pack) -> None:
        if any(self.chunk_sizes.get(chunk.digest) != chunk.size for chunk in pack.chunks):
            return
        offset = 0
        for digest, size, base in pack.objects:
            # A base precedes its dependents and the first copy stands, so there is no cycle.
            if digest not in self.objects and (base is None or base in self.objects):
                depth = 0 if base is None else self.objects[base].depth + 1
                if depth <= MAX_DELTA_DEPTH:
                    self.objects[digest] = RemoteObject(digest, size, base, pack, offset, depth)
            offset += size

    def count_common_records(self, digests: Sequence[str]) -> int:
        """The length of the prefix that the remote shares with the history of `digests`."""
        pairs = list(zip(self.records, digests, strict=False))
        return next((index for index, (entry, digest) in enumerate(pairs) if entry.digest != digest), len(pairs))


def _format_manifest_name(index: int) -> str:
    return f"{index:08}.json"


def read_index(transport: Transport) -> RemoteIndex:
    """Raises IntegrityError if a manifest is missing, malformed or too large."""
    sizes = {name: size for name, size in transport.list_entries(MANIFESTS).items() if name[:-5].isdecimal()}
    names = [_format_manifest_name(index) for index in range(len(sizes))]
    if missing := next((name for name in names if not sizes.get(name)), None):
        raise IntegrityError(f"the remote {transport.url} is damaged: {MANIFESTS}/{missing} is missing or empty")
    if (total := sum(size or 0 for size in sizes.values())) > MAX_INDEX_SIZE:
        raise IntegrityError(f"the manifests of {transport.url} have {total} bytes; the limit is {MAX_INDEX_SIZE}")

    def read_manifest(name: str) -> _Manifest:
        data = transport.read_range(f"{MANIFESTS}/{name}", 0, sizes[name] or 0)
        try:
            require_known_format(dict(decode_json(data, _Version)), f"the remote {transport.url}")
            manifest = decode_json(data, _Manifest)
            for pack in manifest.packs:
                if sum(chunk.size for chunk in pack.chunks) != sum(entry.size for entry in pack.objects):
                    raise ValueError("a pack's chunks and objects differ in size")
        except ValueError as error:
            raise IntegrityError(f"the remote {transport.url} is damaged: {MANIFESTS}/{name}: {error}") from None
        return manifest

    # The chunks are listed second, so that they include those of every listed manifest.
    index = RemoteIndex(len(names), total, chunk_sizes=transport.list_entries(CHUNKS))
    for manifest in map_parallel(read_manifest, names, TRANSFER_COUNT, TRANSFER_COUNT):
        index.records += manifest.records
        for pack in manifest.packs:
            index.add_pack(pack)
    return index


def commit_manifest(transport: Transport, index: RemoteIndex, records: list[RecordEntry], packs: list[Pack]) -> None:
    """Create the manifest that follows those of `index`. Raises Refused if another push created it first."""
    data = msgspec.json.encode(_Manifest(FORMAT, secrets.token_hex(16), records, packs))
    if (total := len(data) + index.size) > MAX_INDEX_SIZE:
        raise Refused(f"the manifests of {transport.url} would have {total} bytes; the limit is {MAX_INDEX_SIZE}")
    if not transport.create_file(f"{MANIFESTS}/{_format_manifest_name(index.manifest_count)}", data):
        raise Refused(f"another push to {transport.url} finished first: run `ledger pull`, then push again")
