"""The two kinds of thing that a diff compares: a recorded revision, and the files of a directory."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ledger.core.segments import Blob, Location, Segment, Tensor
from ledger.core.state import File, State
from ledger.errors import FormatError
from ledger.formats.checkpoint import check_loadable, read_headers
from ledger.formats.model_files import list_model_files
from ledger.storage.history import Revision
from ledger.transaction.session import Session
from ledger.utils.content import Content, FileRange, get_file_range
from ledger.utils.text import join_messages


class DiffSide(Protocol):
    label: str
    state: State
    """Its digests may be placeholders, which equal none of another side."""

    def add_digest(self, segment: Segment) -> Segment:
        """Return `segment` of `state` with its real digest."""

    def find_content(self, segment: Segment) -> Content | None:
        """Return the bytes of `segment`, or None if they are unavailable."""


class RevisionSide:
    def __init__(self, session: Session, revision: Revision, name: str = "") -> None:
        self.label = f"{name} revision {session.history.get_record(revision).number}".lstrip()
        self.state, self._resolver = session.history.get_state(revision), session.resolver

    def add_digest(self, segment: Segment) -> Segment:
        return segment

    def find_content(self, segment: Segment) -> Content | None:
        return self._resolver.find_verified(segment)


class DirectorySide:
    """Only the headers are read at first, so that a segment that equals the other side's is never hashed."""

    def __init__(self, directory: Path, label: str, other: State) -> None:
        """`other` is the state of the other side, if that is a revision."""
        listing = read_headers(directory, dict.fromkeys(list_model_files(directory), True)).match_recorded(other)
        try:
            if listing.problems:
                raise FormatError(join_messages(list(listing.problems.values()), 5))
            if not any(listing.headers.values()):  # An index may name missing shards: their tensors are dropped.
                check_loadable(listing.headers, listing.read)
        except FormatError as error:
            raise FormatError(f"{label}: {error}") from None
        self._ranges: dict[Location, FileRange] = {}
        placeholder, files = f"unhashed {id(self)}", []
        for path, header in listing.headers.items():
            file, tensors = get_file_range(directory / path), {}
            blob = self._ranges[path, None] = file.get_range(0, len(header.raw)) if header else file
            for name, location in header.locations.items() if header else ():
                self._ranges[path, name] = file.get_range(location.start, location.size)
                tensors[name] = Tensor(path, name, location.dtype, location.shape, placeholder)
            files.append(File.from_segments(Blob(path, blob.size, placeholder, header is not None), tensors))
        self.label, self.state = label, State(files)

    def add_digest(self, segment: Segment) -> Segment:
        return replace(segment, sha256=self.find_content(segment).compute_digest())

    def find_content(self, segment: Segment) -> Content:
        return self._ranges[segment.file, segment.name]
