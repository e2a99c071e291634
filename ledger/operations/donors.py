"""Another model whose tensors a change can copy, with a certificate."""

import fnmatch
import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ledger.core.certificates import Source
from ledger.core.paths import LEDGER_DIRECTORY, is_git_file
from ledger.core.records import Record
from ledger.core.segments import Tensor, compute_sha256
from ledger.core.state import State
from ledger.errors import IntegrityError, UsageError
from ledger.formats.checkpoint import CheckpointListing, list_checkpoint, list_loaded_weight_files
from ledger.formats.hub import OTHER_FORMATS, locate_model
from ledger.formats.loader_rules import is_index
from ledger.formats.registry import list_suffixes
from ledger.storage.history import Revision
from ledger.storage.layout import UNRECORDED_HINT
from ledger.storage.resolver import ContentResolver
from ledger.transaction.session import SessionFactory
from ledger.utils.content import Content, FileRange, compute_digests, map_parallel
from ledger.utils.paths import StrPath


class TensorSpec(NamedTuple):
    """What is known of a tensor before it is hashed."""

    file: str
    dtype: str
    shape: tuple[int, ...]


def _read_and_hash(content: Content, buffer: memoryview) -> str:
    hasher, offset = hashlib.sha256(), 0
    for block in content.iter_blocks():
        hasher.update(block)
        buffer[offset : offset + len(block)] = block
        offset += len(block)
    return hasher.hexdigest()


class Donor:
    """A model in a directory or on the Hub (`org/name`, or `org/name@commit`), or a revision of a tracked directory.

    A tensor is hashed when it is first asked for, so taking one layer of a large model costs one layer.
    """

    def __init__(self, source: StrPath, rev: Revision = None, *, history: bool = True) -> None:
        """Locate a model, and download it if it is on the Hub.

        Args:
            source: A directory, or a Hub id (`org/name` or `org/name@commit`).
            rev: A revision, if `source` is tracked.
            history: If false, a tracked directory is read as plain files.

        Raises:
            UsageError: `source` can't be found, or `rev` is given and it isn't tracked.
        """
        self.folder, self.name = locate_model(source)
        self._rev = rev
        self._sources: dict[str, Source] = {}
        self._sessions = history and (self.folder / LEDGER_DIRECTORY).is_dir()
        if rev is not None and not self._sessions:
            raise UsageError(f"{source} isn't tracked, so it has no revision {rev}")

    def __repr__(self) -> str:
        return f"Donor({self.name!r})" if self._rev is None else f"Donor({self.name!r}, {self._rev!r})"

    @cached_property
    def _revision(self) -> tuple[Record, State, ContentResolver] | None:
        if not self._sessions:
            return None
        try:
            with SessionFactory(self.folder).open_read() as session:
                return session.history.get_record(self._rev), session.history.get_state(self._rev), session.resolver
        except IntegrityError:
            if self._rev is not None:
                raise
            return None  # A history that we don't trust names no revision. The directory's bytes are still its bytes.

    @property
    def record(self) -> Record | None:
        """The revision, if the directory is tracked by a key that the user trusts."""
        return self._revision[0] if self._revision else None

    @property
    def origin(self) -> str:
        """The name in certificates: a Hub id with its commit, or a directory's name with its record's digest."""
        return f"{self.name}@{self.record.digest}" if self.record else self.name

    @cached_property
    def _listing(self) -> CheckpointListing:
        listing = list_checkpoint(self.folder)
        if listing.problems and self._revision:
            listing.match_recorded(self._revision[1])
        return listing.require_trackable()

    @cached_property
    def files(self) -> list[str]:
        return list(self._revision[1].files if self._revision else self._listing.headers)

    @property
    def companions(self) -> list[str]:
        """The files that hold no weights in any format: the config, the tokenizer, the licence."""
        weights = (*(f"*{suffix}" for suffix in list_suffixes()), *OTHER_FORMATS)
        others = (path for path in self.files if not is_index(path) and not is_git_file(path))
        return [path for path in others if not any(fnmatch.fnmatchcase(path, pattern) for pattern in weights)]

    @cached_property
    def tensor_specs(self) -> dict[str, TensorSpec]:
        """The tensors that a stock loader reads, by name."""
        if self._revision:
            _, state, resolver = self._revision
            return {
                name: TensorSpec(t.file, t.dtype, t.shape) for name, t in resolver.get_loaded_tensors(state).items()
            }
        headers = ((path, self._listing.headers[path]) for path in list_loaded_weight_files(self.files, self.read_file))
        return {
            name: TensorSpec(path, location.dtype, location.shape)
            for path, header in headers
            for name, location in (header.locations.items() if header else ())
        }

    def read_file(self, path: str) -> bytes:
        """Return the bytes of the file `path`. Raises UsageError if absent, and IntegrityError if unrecorded."""
        if path not in self.files:
            raise UsageError(f"{self.name} has no file {path}")
        if not self._revision:
            return self._listing.read(path)
        _, state, resolver = self._revision
        data = resolver.read_file(state, path)
        if self._rev is None and compute_sha256(self._listing.read(path)) != compute_sha256(data):
            raise self._create_unrecorded_error(f"file {path}")
        return data

    def source(self, name: str) -> Source:
        """Return the tensor `name` as a source for a change. See `sources`."""
        return self.sources([name])[name]

    def sources(self, names: Iterable[str]) -> dict[str, Source]:
        """Hash tensors in parallel.

        Args:
            names: Their stored names.

        Returns:
            A source for each name.

        Raises:
            UsageError: A name is unknown.
            IntegrityError: The donor is tracked, and a tensor has an unrecorded change.
        """
        names = list(names)
        new = [name for name in dict.fromkeys(names) if name not in self._sources]
        if missing := [name for name in new if name not in self.tensor_specs]:
            raise UsageError(f"{self.name} has no tensor stored as {missing[0]}")
        if new:
            resolved = self._read_from_history(new) if self._rev is not None else self._read_from_files(new)
            self._sources |= {tensor.name: Source(tensor, content, self.origin) for tensor, content in resolved}
        return {name: self._sources[name] for name in names}

    def _read_from_history(self, names: list[str]) -> Iterable[tuple[Tensor, Content]]:
        assert self._revision
        _, state, resolver = self._revision
        tensors = [state.files[self.tensor_specs[name].file].tensors[name] for name in names]
        return zip(tensors, list(map_parallel(resolver.require_verified, tensors)), strict=True)

    def read_tensor(self, name: str, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes of the tensor `name`. They are hashed in the same pass, as `source` gives them.

        Raises:
            IntegrityError: The tensor has an unrecorded change, or has changed since it was hashed.
        """
        if name in self._sources or self._rev is not None or name not in self.tensor_specs:
            source = self.source(name)
            if _read_and_hash(source.content, buffer) != source.tensor.sha256:
                raise IntegrityError(f"{source.tensor} of {self.name} changed since it was hashed")
            return
        ((tensor, content),) = self._read_from_files([name], lambda ranges: [_read_and_hash(ranges[0], buffer)])
        if self._sources.setdefault(name, Source(tensor, content, self.origin)).tensor != tensor:
            raise IntegrityError(f"{tensor} of {self.name} changed while it was being read")

    def _read_from_files(
        self, names: list[str], hash_ranges: Callable[[Sequence[Content]], list[str]] = compute_digests
    ) -> Iterable[tuple[Tensor, Content]]:
        ranges = []
        for name in names:
            header = self._listing.headers.get(self.tensor_specs[name].file)
            if (
                header is None
                or name not in header.locations
                or header.locations[name][:2] != self.tensor_specs[name][1:]
            ):
                raise self._create_unrecorded_error(f"tensor {name}")
            ranges.append(FileRange(self.folder / self.tensor_specs[name].file, *header.locations[name][2:]))
        tensors = [
            Tensor(self.tensor_specs[name].file, name, *self.tensor_specs[name][1:], digest)
            for name, digest in zip(names, hash_ranges(ranges), strict=True)
        ]
        # The offsets are older than the digests. Under another header, these would be some other tensor's bytes.
        for path in {tensor.file for tensor in tensors}:
            if not self._has_same_header(path):
                raise IntegrityError(f"{path} of {self.name} was replaced while it was being read")
        for tensor in tensors if self._revision else ():
            if self._revision and self._revision[1].get_segment(tensor.file, tensor.name) != tensor:
                raise self._create_unrecorded_error(str(tensor))
        return zip(tensors, ranges, strict=True)

    def _has_same_header(self, path: str) -> bool:
        header = self._listing.headers[path]
        with (self.folder / path).open("rb") as file:
            return header is not None and file.read(len(header.raw)) == header.raw

    def _create_unrecorded_error(self, description: str) -> IntegrityError:
        return IntegrityError(f"{description} of {self.name} has an unrecorded change: {UNRECORDED_HINT}")

    def match_recorded(self, recorded: State) -> None:
        """Before `state` is first read: make it hold as single blobs the files that `recorded` holds so."""
        self._listing = list_checkpoint(self.folder).match_recorded(recorded).require_trackable()

    @cached_property
    def _scanned(self) -> tuple[State, dict[str, Content]]:
        return self._listing.scan()

    @property
    def state(self) -> State:
        """All that the directory holds now, whatever its history says. This hashes every byte."""
        return self._scanned[0]

    @property
    def contents(self) -> dict[str, Content]:
        """The bytes of `state`, by digest."""
        return self._scanned[1]
