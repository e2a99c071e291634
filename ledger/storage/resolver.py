"""Finds the bytes of any segment of any revision: in the working files, in the store, or supplied by a change."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path

from ledger.core.segments import Segment, Tensor
from ledger.core.state import File, State
from ledger.errors import IntegrityError, MissingBytes, UsageError
from ledger.formats.base import Header
from ledger.formats.checkpoint import list_loaded_weight_files
from ledger.formats.loader_rules import LoaderRules
from ledger.formats.registry import find_format, read_header
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.utils.content import (
    MIN_BULK_COUNT,
    READ_ERRORS,
    SMALL_SIZE,
    Bytes,
    Content,
    FileRange,
    copy_verified,
    find_verified,
    materialize_content,
    read_small_verified,
    read_verified,
)

_MAX_CACHED_COUNT = 1 << 16


def create_missing_error(segment: Segment) -> IntegrityError:
    return MissingBytes(
        f"there is no intact copy of {segment} with digest {segment.sha256[:12]}: "
        "the store is damaged, or never held it because this copy is thin, published or cloned with --rev. "
        "`ledger pull DIR URL --all` fetches what a remote has"
    )


@lru_cache(maxsize=4)
def _parse_header(raw: bytes, file_size: int, path: str) -> Header:
    """Parsing a header costs more than hashing a small tensor, and each step of a change asks for the same one."""
    return read_header(Bytes(raw), file_size, path)


_join_path = lru_cache(maxsize=16)(Path.joinpath)


class ContentResolver:
    def __init__(self, directory: Path, state: State, supplied: Mapping[str, Content] | None = None) -> None:
        """`state` is the expected state of the working files. `supplied` maps digests to new bytes, and is copied."""
        self.directory, self.state = directory, state
        self.store = LocalObjectStore(directory)
        self._supplied = dict(supplied or {})
        self._verified: dict[str, Content] = {}
        self._headers: dict[str, Header] = {}
        self._small: dict[str, bytes] = {}

    def supply(self, digest: str, content: Content) -> None:
        """Make `content` the first candidate for `digest`. It is still verified when it is read."""
        self._supplied[digest] = content

    def get_supplied(self, digest: str) -> Content | None:
        return self._supplied.get(digest)

    def copy_supplied(self) -> Mapping[str, Content]:
        return dict(self._supplied)

    def mark_verified(self, digest: str, content: Content) -> None:
        """Record that the caller hashed `content` under the current lock, so that it isn't hashed again."""
        self._verified[digest] = content

    def iter_candidates(self, segment: Segment) -> Iterator[Content]:
        """Unverified candidates for the segment's bytes, cheapest first."""
        return (content for content in self._iter_sources(segment) if content.size == segment.size)

    def _iter_sources(self, segment: Segment) -> Iterator[Content]:
        if segment.size == 0:
            yield Bytes(b"")
        if segment.sha256 in self._supplied:
            yield self._supplied[segment.sha256]
        is_working = self.state.get_segment(segment.file, segment.name) == segment
        with suppress(IntegrityError):
            yield from [self.locate_working(segment)] if is_working else []
        yield from self.store.iter_candidates(segment.sha256)
        with suppress(IntegrityError):
            yield from (
                [self.locate_working(self._by_digest[segment.sha256])] if segment.sha256 in self._by_digest else []
            )

    @cached_property
    def _by_digest(self) -> dict[str, Segment]:
        return {segment.sha256: segment for segment in self.state.iter_segments()}

    def locate_working(self, segment: Segment) -> FileRange:
        """The byte range of a segment in the working files, unverified."""
        start = (
            0 if segment.name is None else self.get_header(self.state.files[segment.file]).locations[segment.name].start
        )
        return FileRange(_join_path(self.directory, segment.file), start, segment.size)

    def find_verified(self, segment: Segment) -> Content | None:
        """The segment's bytes, hashed during this operation."""
        known = self._verified.get(segment.sha256) or self.store.get_verified(segment.sha256)
        return known or find_verified(self.iter_candidates(segment), segment.sha256)

    @contextmanager
    def open_verified(self, segment: Segment) -> Iterator[Content | None]:
        """`find_verified`, for a writer that reads the bytes more than once: they are decoded only once."""
        if known := self._verified.get(segment.sha256) or self.store.get_verified(segment.sha256):
            yield known
            return
        for candidate in self.iter_candidates(segment):
            with ExitStack() as stack:
                content = None
                with suppress(*READ_ERRORS):
                    content = stack.enter_context(materialize_content(candidate, self.store.root))
                if content and find_verified([content], segment.sha256):
                    yield content
                    return
        yield None

    def require_verified(self, segment: Segment) -> Content:
        if (content := self.find_verified(segment)) is None:
            raise create_missing_error(segment)
        return content

    def read(self, segment: Segment) -> bytearray:
        if (data := read_verified(self.iter_candidates(segment), segment.sha256)) is None:
            raise create_missing_error(segment)
        return data

    def read_small(self, segments: Iterable[Segment], *, require_stored: bool = False) -> dict[str, bytes]:
        """The verified bytes, by digest, of those small `segments` that can be read in bulk, if there are many.

        With `require_stored`, only those that the store holds intact.
        """
        small = {segment.sha256: segment for segment in segments if 0 < segment.size <= SMALL_SIZE}
        if len(small) < MIN_BULK_COUNT:
            return {}
        found = {} if require_stored else {digest: self._small[digest] for digest in small if digest in self._small}
        if not require_stored:
            found |= read_small_verified(
                {d: self._supplied[d] for d in small if d not in found and d in self._supplied}
            )
            with suppress(IntegrityError):
                working = (
                    s for d, s in small.items() if d not in found and self.state.get_segment(s.file, s.name) == s
                )
                found |= read_small_verified({segment.sha256: self.locate_working(segment) for segment in working})
        with suppress(PermissionError):  # The usual path reports it, if the bytes are nowhere else.
            found |= self.store.read_small(small.keys() - found.keys())
        if len(self._small) < _MAX_CACHED_COUNT:
            self._small |= found
        return {digest: data for digest, data in found.items() if len(data) == small[digest].size}

    def copy_segment(self, segment: Segment, target: FileRange) -> FileRange:
        if not copy_verified(self.iter_candidates(segment), segment.sha256, target):
            raise create_missing_error(segment)
        return target

    def get_header(self, file: File) -> Header:
        if file.digest not in self._headers:
            header = _parse_header(bytes(self.read(file.blob)), file.size, file.path)
            described = {name: location[:2] for name, location in header.locations.items()}
            if described != {name: tensor.value[:2] for name, tensor in file.tensors.items()}:
                raise IntegrityError(f"the header of {file.path} doesn't describe the tensors recorded for it")
            self._headers[file.digest] = header
        return self._headers[file.digest]

    def list_segment_offsets(self, file: File) -> list[tuple[Segment, int]]:
        """The file's segments in order, each with its offset."""
        locations = self.get_header(file).locations if file.blob.is_header else {}
        return [(file.blob, 0), *((file.tensors[name], location.start) for name, location in locations.items())]

    def read_file(self, state: State, path: str) -> bytes:
        if path not in state.files:
            raise UsageError(f"there is no tracked file {path}")
        return b"".join(self.read(segment) for segment, _ in self.list_segment_offsets(state.files[path]))

    def list_weight_paths(self) -> list[Path]:
        return [self.directory / path for path in self.state.files if find_format(path)]

    def get_loader_rules(self, state: State) -> LoaderRules:
        return LoaderRules(state.files, lambda path: self.read_file(state, path))

    def list_weight_files(self, state: State) -> list[str]:
        return list_loaded_weight_files(state.files, lambda path: self.read_file(state, path))

    def get_loaded_tensors(self, state: State) -> dict[str, Tensor]:
        """The tensors that a stock loader reads, by name."""
        return {name: t for path in self.list_weight_files(state) for name, t in state.files[path].tensors.items()}

    def find_tensor(self, state: State, name: str, file: str | None = None) -> Tensor | None:
        """The tensor of that name in `file`. Without a file, the one that a loader reads, or else the only one."""
        if file is not None:
            return state.files[file].tensors.get(name) if file in state.files else None
        matches = [f.tensors[name] for f in state.files.values() if f.may_contain(name) and name in f.tensors]
        if len(matches) < 2:
            return matches[0] if matches else None
        loaded_files = self.list_weight_files(state)
        loaded = [tensor for tensor in matches if tensor.file in loaded_files]
        if len(loaded) != 1:
            raise UsageError(f"{name} is in {', '.join(tensor.file for tensor in matches)}: say which file you mean")
        return loaded[0]


def create_unknown_tensor_error(name: str, state: State) -> UsageError:
    names = [tensor.name for tensor in state.tensors()]
    similar = [other for other in names if name.endswith(f".{other}")] or difflib.get_close_matches(
        name, names[:5000], 1
    )
    return UsageError(f"no tensor is stored as {name}" + (f": did you mean {similar[0]}?" if similar else ""))
