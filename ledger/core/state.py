"""What a model directory holds at one revision, and the difference between two such states. No I/O."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from ledger.core.paths import is_trackable
from ledger.core.segments import Blob, Difference, Segment, Tensor, compute_sha256, pair_moves, split_moves
from ledger.errors import IntegrityError

# On arrays of strings and integers, which is all that a state holds, this is RFC 8785 at a tenth of the cost.
_encode_canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def compute_state_digest(file_digests: Mapping[str, str]) -> str:
    return compute_sha256(_encode_canonical(sorted(file_digests.items())).encode())


class File:
    """One file of a state. Its canonical `entry` is parsed only when asked, so untouched shards cost nothing."""

    def __init__(self, path: str, entry: bytes) -> None:
        if not is_trackable(path):
            raise IntegrityError(f"the path {path!r} leads outside the tracked part of the directory")
        self.path, self.entry, self.digest = path, entry, compute_sha256(entry)

    def __repr__(self) -> str:
        return f"<File {self.path!r}: {self.size} bytes, {len(self.tensors)} tensors>"

    @classmethod
    def from_segments(cls, blob: Blob, tensors: Mapping[str, Tensor]) -> "File":
        rows = [tensors[name].row for name in sorted(tensors)] if blob.is_header else None
        file = cls(blob.file, _encode_canonical([blob.size, blob.sha256, rows]).encode())
        file.__dict__["_parsed"] = blob, tensors
        return file

    @cached_property
    def _parsed(self) -> tuple[Blob, Mapping[str, Tensor]]:
        size, digest, rows = json.loads(self.entry)
        tensors = {name: Tensor(self.path, name, dtype, tuple(shape), sha) for name, dtype, shape, sha in rows or ()}
        return Blob(self.path, size, digest, rows is not None), tensors

    @property
    def blob(self) -> Blob:
        return self._parsed[0]

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self._parsed[1]

    @property
    def is_whole(self) -> bool:
        """Whether the file is one blob, and not a header with tensors. The entry isn't parsed."""
        return self.entry.endswith(b"null]")

    def may_contain(self, name: str) -> bool:
        """False if no tensor here has that name. Far cheaper than parsing the entry."""
        return "_parsed" in self.__dict__ or _encode_canonical(name).encode(errors="replace") in self.entry

    @property
    def segments(self) -> list[Segment]:
        return [self.blob, *self.tensors.values()]

    @cached_property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)


class State:
    """Every tracked file, down to each tensor's name, dtype, shape and digest."""

    def __init__(self, files: Iterable[File] = ()) -> None:
        self.files: Mapping[str, File] = {file.path: file for file in sorted(files, key=lambda file: file.path)}

    def __repr__(self) -> str:
        return f"<State {self.digest[:12]}: {len(self.files)} files, {sum(1 for _ in self.tensors())} tensors>"

    @classmethod
    def from_segments(cls, segments: Iterable[Segment]) -> "State":
        return cls().apply(Difference(segment.file, segment.name, None, segment) for segment in segments)

    @cached_property
    def digest(self) -> str:
        return compute_state_digest({path: file.digest for path, file in self.files.items()})

    def iter_segments(self) -> Iterator[Segment]:
        return (segment for file in self.files.values() for segment in file.segments)

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for file in self.files.values() for tensor in file.tensors.values())

    def get_segment(self, path: str, name: str | None) -> Segment | None:
        file = self.files.get(path)
        return None if file is None else file.blob if name is None else file.tensors.get(name)

    def fingerprint(self, names: Iterable[str] | None = None) -> str:
        """Return a digest of the tensors with these `names` (by default all), independent of their files."""
        selected = None if names is None else set(names)
        rows = sorted(
            _encode_canonical(tensor.row) for tensor in self.tensors() if selected is None or tensor.name in selected
        )
        return compute_sha256(f"[{','.join(rows)}]".encode())

    def differences(self, after: "State") -> list[Difference]:
        """Return the differences that lead from this state to `after`."""
        differences = []
        for path in sorted(self.files.keys() | after.files.keys()):
            sides = self.files.get(path), after.files.get(path)
            if sides[0] and sides[1] and sides[0].digest == sides[1].digest:
                continue
            old, new = ({segment.name: segment for segment in file.segments} if file else {} for file in sides)
            names = [name for name in old | new if old.get(name) != new.get(name)]
            differences += [Difference(path, name, old.get(name), new.get(name)) for name in names]
        return pair_moves(differences)

    def apply(self, differences: Iterable[Difference]) -> "State":
        """Return the state after `differences`. Raises IntegrityError if one doesn't start from this state."""
        by_file = defaultdict(list)
        for difference in split_moves(differences):
            if self.get_segment(*difference.location) != difference.before:
                raise IntegrityError(f"{difference.before or difference.after} doesn't start from the state before it")
            by_file[difference.file].append(difference)
        files = dict(self.files)
        for path, changes in by_file.items():
            old = files.pop(path, None)
            blob: Segment | None = old.blob if old else None
            tensors = dict(old.tensors) if old else {}
            for change in changes:
                if change.name is None:
                    blob = change.after
                elif isinstance(change.after, Tensor):
                    tensors[change.name] = change.after
                else:
                    tensors.pop(change.name, None)
            if tensors and not (isinstance(blob, Blob) and blob.is_header):
                raise IntegrityError(f"{path} would hold tensors without a header")
            if isinstance(blob, Blob):
                files[path] = File.from_segments(blob, tensors)
        return State(files.values())
