"""The safetensors format, with a strict header parser."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

from ledger.core.dtypes import DTYPES, count_bits
from ledger.errors import UsageError
from ledger.formats.base import CheckpointFormat, Header, TensorLocation, reject_lfs_pointer
from ledger.utils.content import Content

MAX_HEADER_SIZE = 100_000_000  # The format's own limit.
MAX_RANK = 64
MAX_DEPTH = 128  # The safetensors library's JSON parser has this limit too.
_MAX_COUNT = 2**53  # Canonical JSON holds no larger integer.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# As signed bytes, an opening bracket is +1 and a closing bracket is -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class SafetensorsFormat(CheckpointFormat):
    name, suffix = "safetensors", ".safetensors"
    default_metadata: ClassVar[Mapping[str, str]] = {"format": "pt"}
    reserved_names = ("__metadata__",)

    def parse_header(self, file: Content, file_size: int) -> Header:
        return _parse_header(_read_raw_header(file), file_size)

    def build_header(
        self, specs: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str] | None
    ) -> bytes:
        entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
        end = 0
        # Wider dtypes go first, which keeps every tensor aligned.
        for name, (dtype, shape) in sorted(specs.items(), key=lambda item: (-count_bits(item[1][0]), item[0])):
            if dtype not in DTYPES:
                raise UsageError(f"{name} is {dtype}, which a safetensors file can't hold")
            start, end = end, end + count_bits(dtype, shape) // 8
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def _read_raw_header(file: Content) -> bytes:
    start = bytes(file.read(0, min(file.size, 32)))
    reject_lfs_pointer(file)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_SIZE:
        raise ValueError(f"its header claims {length:,} bytes, over the limit of {MAX_HEADER_SIZE:,}")
    if 8 + length > file.size:
        raise ValueError("its header runs past the end of the file")
    if not start[8:].lstrip().startswith(b"{"):
        raise ValueError("its header isn't a JSON object")
    return bytes(file.read(0, 8 + length))


def _check_depth(text: bytes) -> None:
    """Refuse deep nesting before parsing: the JSON parser allocates until it has used up the C stack."""
    steps = memoryview(_STRING.sub(b"", text).translate(_DEPTH_STEPS, _NON_BRACKETS)).cast("b")
    if (depth := max(itertools.accumulate(steps), default=0)) > MAX_DEPTH:
        raise ValueError(f"its header is nested too deeply: the depth is {depth:,}, and the limit is {MAX_DEPTH}")


def _parse_header(raw: bytes, file_size: int) -> Header:
    _check_depth(raw[8:])
    entries = json.loads(raw[8:].decode(), object_pairs_hook=_reject_duplicates)
    metadata = entries.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise ValueError("its metadata isn't a map of strings")
    locations = sorted(
        ((name, _parse_location(name, entry, len(raw))) for name, entry in entries.items()),
        key=lambda item: item[1][2:],
    )
    end = len(raw)
    for name, location in locations:
        if location.start != end:
            raise ValueError(f"tensor {name} " + ("overlaps another" if location.start < end else "follows a hole"))
        end += location.size
    if end != file_size:
        problem = "trailing bytes follow the last tensor" if end < file_size else "bytes are missing from its end"
        raise ValueError(f"{abs(file_size - end):,} {problem}")
    return Header(raw, dict(locations), metadata)


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError(f"its header has the duplicate name {Counter(name for name, _ in pairs).most_common(1)[0][0]}")
    return entries


def _parse_location(name: str, entry: Any, data_start: int) -> TensorLocation:
    name.encode()  # Raises for a lone surrogate, which a JSON escape can encode.
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]}:
            if len(shape) > MAX_RANK:
                raise ValueError(f"the shape of tensor {name} has {len(shape)} dimensions; the limit is {MAX_RANK}")
            if not all(type(count) is int and 0 <= count < _MAX_COUNT for count in (*shape, start, end)):
                raise ValueError(f"tensor {name} is malformed: shape and data_offsets must be integers in [0, 2^53)")
            if dtype not in DTYPES:
                raise ValueError(f"tensor {name} has the unknown dtype {dtype}")
            if count_bits(dtype, shape) != 8 * (end - start):
                raise ValueError(f"the data_offsets of tensor {name} don't fit its dtype and shape")
            return TensorLocation(dtype, tuple(shape), data_start + start, end - start)
    raise ValueError(f"the entry of tensor {name} is malformed: expected dtype, shape and data_offsets")
