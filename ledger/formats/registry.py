"""The checkpoint formats whose files are tracked tensor by tensor. Any other file is tracked as one blob."""

from collections.abc import Collection

from ledger.errors import FormatError
from ledger.formats.base import CheckpointFormat, Header
from ledger.formats.gguf import GgufFormat
from ledger.formats.safetensors import SafetensorsFormat
from ledger.utils.content import Content

FORMATS: list[CheckpointFormat] = [SafetensorsFormat(), GgufFormat()]
"""In a directory with several formats, the first holds the model's weights."""


def find_format(path: str) -> CheckpointFormat | None:
    """Return the format of the file `path`, or None if it holds no tracked tensors."""
    return next((file_format for file_format in FORMATS if path.endswith(file_format.suffix)), None)


def is_later_format(path: str) -> bool:
    """Whether `path` is in a checkpoint format that earlier releases recorded as a single blob."""
    return find_format(path) not in (None, FORMATS[0])


def select_primary_files(paths: Collection[str]) -> list[str]:
    """Those of `paths` that are in the first format that any of them has."""
    groups = ([path for path in paths if path.endswith(suffix)] for suffix in list_suffixes())
    return next(filter(None, groups), [])


def list_suffixes() -> list[str]:
    return [file_format.suffix for file_format in FORMATS]


def read_header(file: Content, file_size: int, path: str) -> Header:
    """Parse the header of `file` in the format that `path` names. Raises FormatError."""
    if (file_format := find_format(path)) is None:
        raise FormatError(f"{path} has no header, as its name doesn't end in {' or '.join(list_suffixes())}")
    return file_format.read_header(file, file_size, path)
