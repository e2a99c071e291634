"""The interface of a file format that holds tensors."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ledger.errors import FormatError
from ledger.utils.content import Content


class TensorLocation(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    """From the start of the file."""
    size: int


@dataclass(frozen=True)
class Header:
    raw: bytes
    """All that precedes the first tensor, the length included."""
    locations: dict[str, TensorLocation]
    """In the file's order."""
    metadata: dict[str, str] | None


class CheckpointFormat(ABC):
    """A file of this format is a header followed by tensors, which cover the rest without a gap or an overlap.

    To add a format, subclass this in a new module and list an instance in `registry.FORMATS`.
    """

    name: ClassVar[str]
    suffix: ClassVar[str]
    """The end of the name of every file in this format."""
    default_metadata: ClassVar[Mapping[str, str] | None] = None
    """The metadata of a new file."""
    reserved_names: ClassVar[Container[str]] = ()
    """The names that no tensor may have."""
    has_fixed_layout: ClassVar[bool] = False
    """Whether a change may only replace the bytes of tensors. Such a format needs no `build_header`."""

    @abstractmethod
    def parse_header(self, file: Content, file_size: int) -> Header:
        """Parse the start of a file of `file_size` bytes. `file` may end with the header. Raises ValueError."""

    def build_header(
        self, specs: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str] | None
    ) -> bytes:
        """Serialize a header for tensors with these (dtype, shape) `specs`. The format chooses their order."""
        raise NotImplementedError

    def read_header(self, file: Content, file_size: int, path: str) -> Header:
        """Call `parse_header`, and raise a FormatError that names `path` if the file is invalid."""
        try:
            return self.parse_header(file, file_size)
        except ValueError as error:
            raise FormatError(f"{path} isn't a valid {self.name} file: {error}") from None


def reject_lfs_pointer(file: Content) -> None:
    """Raise ValueError if `file` is the placeholder that git leaves for a large file."""
    if bytes(file.read(0, min(file.size, 32))).startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer. Run `git lfs pull` to fetch the weights")
