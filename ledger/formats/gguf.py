"""The GGUF format of llama.cpp, with a strict header parser.

The `gguf` package's reader isn't used: it takes seconds on a vocabulary, has no limits, and needs a whole file.
"""

import re
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ledger.core.dtypes import BLOCK_DTYPES, count_bits
from ledger.errors import FormatError
from ledger.formats.base import CheckpointFormat, Header, TensorLocation, reject_lfs_pointer
from ledger.utils.content import BLOCK_SIZE, Content, get_file_range

MAX_HEADER_SIZE = 100_000_000
MAX_ENTRY_COUNT = 65_536
"""Of metadata keys, and of tensors."""
MAX_STRING_COUNT = 4_000_000
"""In all arrays together. The largest vocabularies have under a million tokens and merges."""
MAX_NAME_SIZE = 1024
MAX_RANK = 4
PADDING_SUFFIX = " (padding)"

# ggml's numbers for the types. This table is part of the ledger's format: a tensor of any other type is `U8`.
TENSOR_TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}
_TYPE_NUMBERS = {dtype: number for number, dtype in TENSOR_TYPES.items()}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_COUNT = 2**53  # Canonical JSON holds no larger integer.
_SPLIT_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class GgufHeader(Header):
    """`metadata` has the values that are strings."""

    fields: dict[str, bytes]
    """Every metadata value as it is stored, after its 4-byte type."""
    alignment: int

    @property
    def tensors(self) -> dict[str, TensorLocation]:
        """`locations`, without the padding."""
        return {name: location for name, location in self.locations.items() if not name.endswith(PADDING_SUFFIX)}

    def build_variant(
        self, specs: Mapping[str, tuple[str, tuple[int, ...]]], strings: Mapping[str, str | None]
    ) -> bytes:
        """Serialize a header with this one's metadata and alignment.

        Args:
            specs: Each tensor's dtype and shape, in the file's order. Each is to be padded to the alignment.
            strings: Metadata values to add or replace. None removes a key.
        """
        fields = self.fields | {key: struct.pack("<I", _STRING) + _encode_string(v or "") for key, v in strings.items()}
        parts = [_encode_string(key) + value for key, value in fields.items() if strings.get(key, "") is not None]
        data, offset = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(specs), len(parts)) + b"".join(parts)), 0
        for name, (dtype, shape) in specs.items():
            data += _encode_string(name)
            data += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], _TYPE_NUMBERS[dtype], offset)
            offset = _align(offset + count_bits(dtype, shape) // 8, self.alignment)
        return bytes(data.ljust(_align(len(data), self.alignment), b"\0"))


class GgufFormat(CheckpointFormat):
    name, suffix = "GGUF", ".gguf"
    has_fixed_layout = True

    def parse_header(self, file: Content, file_size: int) -> GgufHeader:
        reject_lfs_pointer(file)
        reader = _HeaderReader(file)
        if reader.read_bytes(4) != b"GGUF":
            raise ValueError("it doesn't start with the bytes GGUF")
        version, tensor_count, field_count = reader.unpack("IQQ")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}; only little-endian versions 2 and 3 are read")
        if (count := max(tensor_count, field_count)) > MAX_ENTRY_COUNT:
            raise ValueError(f"it claims {count:,} tensors or metadata keys; the limit is {MAX_ENTRY_COUNT:,}")
        fields = {key: reader.read_value(key) for key in reader.iter_names(field_count)}
        entries = [reader.read_tensor_entry(name) for name in reader.iter_names(tensor_count)]
        alignment = _get_alignment(fields)
        if entries or file_size != reader.offset:  # llama.cpp doesn't require padding in a file without tensors.
            reader.skip(-reader.offset % alignment)
        locations = _locate_tensors(entries, reader.offset, file_size, alignment)
        strings = {key: value[12:].decode(errors="replace") for key, value in fields.items() if value[0] == _STRING}
        return GgufHeader(bytes(reader.data[: reader.offset]), locations, strings, fields, alignment)


def read_gguf_headers(path: Path) -> dict[Path, GgufHeader]:
    """Read the header of a GGUF file or, if it is named like one part of a split model, of every part in order.

    Raises:
        FormatError: A file is invalid, or a part is missing.
    """
    headers = {}
    for part in map(path.with_name, list_split_paths(path.name)):
        if not part.is_file():
            raise FormatError(f"there is no GGUF file {part}")
        file = get_file_range(part)
        header = GgufFormat().read_header(file, file.size, str(part))
        assert isinstance(header, GgufHeader)
        headers[part] = header
    return headers


def list_split_paths(path: str) -> list[str]:
    """The parts of the split model that `path` belongs to, or only `path`."""
    match = _SPLIT_NAME.fullmatch(path)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def require_complete_splits(paths: Collection[str]) -> None:
    """Raise FormatError if `paths` has some parts of a split model and lacks others."""
    checked: set[str] = set()
    for path in (path for path in paths if path not in checked):
        checked.update(parts := list_split_paths(path))
        if missing := next((part for part in parts if part not in paths), None):
            raise FormatError(f"{path} is one of {len(parts)} parts of a split model, and {missing} is missing")


class _TensorEntry(NamedTuple):
    name: str
    dtype: str | None
    """None if it isn't in `TENSOR_TYPES`."""
    shape: tuple[int, ...]
    offset: int


class _HeaderReader:
    """Reads a file from its start, as far as the header turns out to go."""

    def __init__(self, file: Content) -> None:
        self._file, self.data, self.offset, self._string_count = file, bytearray(), 0, 0

    def skip(self, count: int) -> None:
        self.offset += count
        if self.offset <= len(self.data):
            return
        if self.offset > MAX_HEADER_SIZE:
            raise ValueError(f"its header claims at least {self.offset:,} bytes; the limit is {MAX_HEADER_SIZE:,}")
        if self.offset > self._file.size:
            raise ValueError("its header runs past the end of the file")
        end = min(self.offset + BLOCK_SIZE, self._file.size, MAX_HEADER_SIZE)
        self.data += self._file.read(len(self.data), end - len(self.data))

    def read_bytes(self, count: int) -> bytearray:
        self.skip(count)
        return self.data[self.offset - count : self.offset]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.read_bytes(struct.calcsize(f"<{codes}")))

    def iter_names(self, count: int) -> Iterator[str]:
        """Read the name that starts each of `count` entries. The caller reads the rest of each."""
        names = set()
        for _ in range(count):
            if not 0 < (size := self.unpack("Q")[0]) <= MAX_NAME_SIZE:
                raise ValueError(f"a key or tensor name has {size:,} bytes; it must have 1 to {MAX_NAME_SIZE:,}")
            if (name := self.read_bytes(size).decode()) in names or "\0" in name:
                raise ValueError(f"the name {name!r} occurs twice, or contains a NUL")
            names.add(name)
            yield name

    def read_value(self, key: str) -> bytes:
        start, (value_type,), count = self.offset, self.unpack("I"), 1
        if value_type == _ARRAY:
            value_type, count = self.unpack("IQ")
        if value_type == _STRING:
            self._skip_strings(count)
        elif value_type in _SCALAR_CODES:
            self.skip(count * struct.calcsize(f"<{_SCALAR_CODES[value_type]}"))
        else:
            raise ValueError(f"the key {key} is a nested array, or has the unknown value type {value_type}")
        return bytes(self.data[start : self.offset])

    def _skip_strings(self, count: int) -> None:
        self._string_count += count
        if self._string_count > MAX_STRING_COUNT:
            raise ValueError(f"its metadata claims {self._string_count:,} strings; the limit is {MAX_STRING_COUNT:,}")
        unpack_size, data, offset = struct.Struct("<Q").unpack_from, self.data, self.offset
        for _ in range(count):
            try:
                offset += unpack_size(data, offset)[0] + 8
            except (struct.error, OverflowError, IndexError):  # The size lies beyond the bytes read so far.
                self.skip(offset + 8 - self.offset)
                offset += unpack_size(data, offset)[0] + 8
        self.skip(offset - self.offset)

    def read_tensor_entry(self, name: str) -> _TensorEntry:
        if name.endswith(PADDING_SUFFIX):
            raise ValueError(f"the tensor name {name!r} is reserved for padding")
        if (rank := self.unpack("I")[0]) > MAX_RANK:
            raise ValueError(f"the shape of tensor {name} has {rank} dimensions; the limit is {MAX_RANK}")
        *dimensions, type_number, offset = self.unpack(f"{rank}QIQ")
        dtype, shape = TENSOR_TYPES.get(type_number), tuple(reversed(dimensions))
        if max(shape, default=0) >= _MAX_COUNT:
            raise ValueError(f"the shape of tensor {name} has a dimension of 2^53 or more")
        if dtype in BLOCK_DTYPES and (shape[-1] if shape else 1) % BLOCK_DTYPES[dtype].length:
            raise ValueError(f"the rows of tensor {name}, of shape {list(shape)}, aren't whole blocks of {dtype}")
        return _TensorEntry(name, dtype, shape, offset)


def _get_alignment(fields: Mapping[str, bytes]) -> int:
    value = fields.get("general.alignment", struct.pack("<II", _UINT32, 32))
    alignment = int.from_bytes(value[4:], "little") if value[0] == _UINT32 else 0
    if alignment.bit_count() != 1:
        raise ValueError("general.alignment must be a power of two, of type uint32")
    return alignment


def _locate_tensors(
    entries: list[_TensorEntry], data_start: int, file_size: int, alignment: int
) -> dict[str, TensorLocation]:
    """The tensors and the padding after each, which together cover the file from `data_start`."""
    entries = sorted(entries, key=lambda entry: (entry.offset, 0 not in entry.shape))
    starts = [*(data_start + entry.offset for entry in entries), file_size]
    if starts[0] != data_start:
        raise ValueError(f"{starts[0] - data_start:,} bytes after its header belong to no tensor")
    locations = {}
    for (name, dtype, shape, _), start, following in zip(entries, starts, starts[1:], strict=False):
        if dtype is None:
            dtype, shape = "U8", (max(following - start, 1),)
        end, is_last = start + count_bits(dtype, shape) // 8, name == entries[-1].name
        if end > file_size:
            raise ValueError(f"tensor {name} ends {end - file_size:,} bytes past the end of the file")
        # Some writers don't pad the last tensor.
        if following != _align(end, alignment) and not (is_last and following == end):
            subject = "the file ends" if is_last else "the next tensor starts"
            raise ValueError(f"after tensor {name}, {subject} at {following:,}, not at {_align(end, alignment):,}")
        locations[name] = TensorLocation(dtype, shape, start, end - start)
        if following > end:
            locations[name + PADDING_SUFFIX] = TensorLocation("U8", (following - end,), end, following - end)
    return locations


def _align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _encode_string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data
