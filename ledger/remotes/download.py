"""Reads records and objects from an untrusted remote.

1. A trusted key must have signed the newest record, and each earlier one must have the digest that its successor names.
2. An object is read only for a digest in those records, and only if its size fits the signed one.
3. An object enters the store only after it has decoded to that digest, so an interrupted download resumes.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ledger.core.chain import RecordRow, read_record
from ledger.core.records import Record
from ledger.core.segments import Segment
from ledger.core.signed import SignedDocument, format_untrusted_key
from ledger.errors import IntegrityError
from ledger.remotes.manifests import CHUNK_SIZE, MAX_ATTACHMENT_SIZE, MAX_RECORD_SIZE, RemoteIndex, RemoteObject
from ledger.remotes.transport import CHUNKS, TRANSFER_COUNT, Transport
from ledger.storage.objects.codecs import EncodedObject
from ledger.storage.resolver import ContentResolver
from ledger.utils.content import BLOCK_SIZE, Bytes, Content, Spool, find_verified, map_parallel, map_with_progress
from ledger.utils.progress import track_progress

_MAX_GAP = 1 << 16
"""Reading this many unneeded bytes costs less than a second request."""


def _group_adjacent(entries: Iterable[RemoteObject]) -> list[list[RemoteObject]]:
    """Runs of objects that one request can read: those of one pack, up to a chunk's size."""
    by_pack = defaultdict(list)
    for entry in entries:
        by_pack[entry.pack].append(entry)
    runs: list[list[RemoteObject]] = []
    for members in by_pack.values():
        start = end = -CHUNK_SIZE - _MAX_GAP
        for entry in sorted(members, key=lambda entry: entry.offset):
            if entry.offset - end > _MAX_GAP or entry.offset + entry.size - start > CHUNK_SIZE:
                runs.append([])
                start = entry.offset
            runs[-1].append(entry)
            end = entry.offset + entry.size
    return runs


class Downloader:
    def __init__(self, transport: Transport, index: RemoteIndex, scratch_directory: Path) -> None:
        self._transport, self._index, self._scratch_directory = transport, index, scratch_directory
        self._source = f"the remote {transport.url}"
        self.object_count = self.received_bytes = 0
        self._decoded = Spool(scratch_directory)

    def close(self) -> None:
        self._decoded.close()

    def _iter_ranges(self, run: Sequence[RemoteObject]) -> Iterator[tuple[str, int, int]]:
        """The path, start and size of each part of a chunk that `run` covers."""
        chunks, start, stop = run[0].pack.chunks, run[0].offset, run[-1].offset + run[-1].size
        offsets = [0, *itertools.accumulate(chunk.size for chunk in chunks)]
        for index in range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)):
            first = max(start, offsets[index])
            yield f"{CHUNKS}/{chunks[index].digest}", first - offsets[index], min(stop, offsets[index + 1]) - first

    @contextmanager
    def _read_run(self, run: Sequence[RemoteObject]) -> Iterator[list[Content]]:
        """The encoded bytes of each object. One that is larger than a chunk goes through a spool."""
        parts = (self._transport.read_range(*arguments) for arguments in self._iter_ranges(run))
        with ExitStack() as stack:
            if run[0].size > CHUNK_SIZE:
                spool = stack.enter_context(closing(Spool(self._scratch_directory)))
                first, *_ = [spool.add(Bytes(part)) for part in parts]
                yield [first.get_range(0, run[0].size)]
            else:
                data = memoryview(b"".join(parts))
                yield [Bytes(data[entry.offset - run[0].offset :][: entry.size]) for entry in run]

    def _create_damage_error(self, entry: RemoteObject, description: object) -> IntegrityError:
        paths = ", ".join(path for path, _, _ in itertools.islice(self._iter_ranges([entry]), 3))
        return IntegrityError(
            f"{description} on {self._source} doesn't have the digest {entry.digest[:12]}. "
            f"To repair it, delete {paths} there, and push from an intact copy"
        )

    def _require_size(self, size: int, limit: int, description: object) -> None:
        if size > limit:
            raise IntegrityError(f"{description} on {self._source} has {size} bytes; the limit is {limit}")

    def _parse_object(self, entry: RemoteObject, file: Content, limit: int, description: object) -> EncodedObject:
        try:
            encoded = EncodedObject.parse(file, self._source)
        except IntegrityError:
            raise self._create_damage_error(entry, description) from None
        self._require_size(encoded.size, limit, description)
        if encoded.base != entry.base or not encoded.is_intact():
            raise self._create_damage_error(entry, description)
        return encoded

    def read_records(self, first_number: int, trusted: Container[str]) -> list[Record]:
        """The records from `first_number` on, oldest first, under rule 1. The caller checks the rest of the chain."""
        listed = self._index.records
        numbers = {listed[number].digest: number for number in range(first_number, len(listed))}
        for digest, number in numbers.items():
            if digest not in self._index.objects:
                raise IntegrityError(f"record {number} is missing from {self._source}: push from an intact copy")
            self._require_size(self._index.objects[digest].size, MAX_RECORD_SIZE, f"record {number}")

        def read_run(run: Sequence[RemoteObject]) -> dict[str, Content]:
            with self._read_run(run) as files:
                return {entry.digest: Bytes(file.read_all()) for entry, file in zip(run, files, strict=True)}

        runs = _group_adjacent(self._index.objects[digest] for digest in numbers)
        runs.sort(key=lambda run: -max(numbers[entry.digest] for entry in run))
        records: list[Record] = []
        downloaded: dict[str, Content] = {}
        with closing(map_parallel(read_run, runs, TRANSFER_COUNT, TRANSFER_COUNT)) as results:
            for number in range(len(listed) - 1, first_number - 1, -1):
                digest, signature = listed[number]
                if numbers[digest] != number or (records and records[-1].previous != digest):
                    raise IntegrityError(f"record {number + 1} on {self._source} doesn't follow the record before it")
                while digest not in downloaded:
                    downloaded |= next(results)
                entry, description = self._index.objects[digest], f"record {number}"
                encoded = self._parse_object(entry, downloaded.pop(digest), MAX_RECORD_SIZE, description)
                signed = SignedDocument(bytes(encoded.decode(None).read_all()), signature)
                try:
                    records.append(read_record(RecordRow(number, digest, signed), trusted))
                except IntegrityError as error:
                    raise IntegrityError(f"{self._source} doesn't verify: {error}") from None
                if records[0].key not in trusted:
                    key = format_untrusted_key(records[0].key)
                    raise IntegrityError(f"record {number} on {self._source} is signed by {key}")
                self.received_bytes += entry.size
        return records[::-1]

    def fetch_objects(
        self,
        resolver: ContentResolver,
        digests: Iterable[str],
        segments: Mapping[str, Segment],
        retained: Container[str],
        *,
        store_working: bool = False,
    ) -> set[str]:
        """Add `digests` and their bases to the store, unless it or the working files have them.

        Args:
            resolver: Of the directory that receives the objects.
            digests: Of segments, or else of attachments.
            segments: Every segment of the signed history, by digest.
            retained: Digests that are about to be read. Their deltas are decoded once, and supplied to `resolver`.
            store_working: Also copy those `digests` into the store that only the working files have.

        Returns:
            The digests that neither side has.
        """
        store, needed = resolver.store, dict[str, RemoteObject]()
        store.batch_small_objects()
        working = {segment.sha256: segment for segment in resolver.state.iter_segments()}

        def list_missing(candidates: Iterable[str]) -> list[str]:
            items = list(dict.fromkeys(candidates))
            costs = map_with_progress(
                "Checking", store.get_replay_cost, items, lambda item: segments[item].size if item in segments else 0
            )
            return [digest for digest, cost in zip(items, costs, strict=True) if cost is None]

        missing = list_missing(digest for digest in digests if store_working or digest not in working)
        unavailable = {digest for digest in missing if digest not in self._index.objects and digest not in working}
        while missing:
            entries = []
            for digest in missing:
                if digest in working and (content := resolver.find_verified(working[digest])) is not None:
                    store.add_segment(working[digest], content)  # A base that a thin ledger hasn't stored yet.
                elif digest in self._index.objects:
                    entries.append(needed.setdefault(digest, self._check_entry(self._index.objects[digest], segments)))
            missing = list_missing(entry.base for entry in entries if entry.base and entry.base not in needed)
        store.flush()

        def fetch_run(run: Sequence[RemoteObject]) -> int:
            with self._read_run(run) as files:
                for entry, file in zip(run, files, strict=True):
                    self._store_verified(resolver, entry, file, segments.get(entry.digest), entry.digest in retained)
            return sum(entry.size for entry in run)

        by_depth = defaultdict(list)
        for entry in needed.values():
            by_depth[entry.depth].append(entry)
        with track_progress("Downloading", sum(entry.size for entry in needed.values()), "B") as advance:
            for depth in sorted(by_depth):  # An object can be verified only when its base is in the store.
                try:
                    for size in map_parallel(fetch_run, _group_adjacent(by_depth[depth]), worker_count=TRANSFER_COUNT):
                        advance(size)
                        self.received_bytes += size
                finally:
                    store.flush()
        self.object_count += len(needed)
        return unavailable

    def _check_entry(self, entry: RemoteObject, segments: Mapping[str, Segment]) -> RemoteObject:
        """Rule 2, before any byte is read."""
        segment = segments.get(entry.digest)
        description = segment or "an attachment"
        self._require_size(entry.size, 2 * (segment.size if segment else MAX_ATTACHMENT_SIZE) + BLOCK_SIZE, description)
        if entry.base is not None and entry.base not in segments:
            raise IntegrityError(f"{description} on {self._source} is a delta against bytes that no record names")
        return entry

    def _spool_each(self, candidates: Iterable[Content]) -> Iterator[Content]:
        for content in candidates:
            with suppress(IntegrityError):
                yield self._decoded.add(content)

    def _store_verified(
        self, resolver: ContentResolver, entry: RemoteObject, file: Content, segment: Segment | None, is_retained: bool
    ) -> None:
        description = segment or "an attachment"
        encoded = self._parse_object(entry, file, segment.size if segment else MAX_ATTACHMENT_SIZE, description)
        bases: Iterable[Content | None] = resolver.store.iter_candidates(entry.base) if entry.base else [None]
        candidates: Iterable[Content] = map(encoded.decode, bases)
        if is_retained and entry.base:
            candidates = self._spool_each(candidates)
        if (content := find_verified(candidates, entry.digest)) is None:
            raise self._create_damage_error(entry, description)
        if is_retained and entry.base:
            resolver.supply(entry.digest, content)
        resolver.store.write_object(entry.digest, file.iter_blocks())
