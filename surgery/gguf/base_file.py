"""The GGUF file that an export starts from."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

import ledger
from ledger import FormatError, IntegrityError, StrPath
from surgery.errors import Unsupported
from surgery.gguf.quantisation import dequantise_bytes

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


class EncodedTensor(NamedTuple):
    dtype: str
    data: bytes


class BaseFile:
    """A GGUF file, or all parts of a split one. Every read of a tensor gives the bytes that the first one gave.

    Attributes:
        header: The first part's, which has the metadata.
        tensors: Each tensor's dtype, shape and byte range, in the files' order.
    """

    def __init__(self, path: StrPath) -> None:
        self.path, headers = path, ledger.read_gguf_headers(Path(path))
        self.header = next(iter(headers.values()))
        self.tensors = {name: location for header in headers.values() for name, location in header.tensors.items()}
        self._paths = {name: part for part, header in headers.items() for name in header.tensors}
        self._digests: dict[str, str] = {}
        if len(self.tensors) != sum(len(header.tensors) for header in headers.values()):
            raise FormatError(f"two parts of {path} hold a tensor of the same name")
        if (count := self.get_integer("split.count") or 1) != len(headers):
            raise FormatError(f"{path} is one of {count} parts: name them like model-00001-of-{count:05}.gguf")

    def get_integer(self, key: str) -> int | None:
        return int.from_bytes(self.header.fields[key][4:12], "little") if key in self.header.fields else None

    def get_string(self, key: str) -> str | None:
        return (self.header.metadata or {}).get(key)

    def read_bytes(self, name: str) -> bytes:
        with self._paths[name].open("rb") as file:
            file.seek(self.tensors[name].start)
            data = file.read(self.tensors[name].size)
        digest = ledger.compute_sha256(data)
        if len(data) != self.tensors[name].size or self._digests.setdefault(name, digest) != digest:
            raise IntegrityError(f"{self._paths[name]} changed while it was being read")
        return data

    def read_values(self, name: str) -> Tensor:
        dtype, shape = self.tensors[name][:2]
        try:
            return dequantise_bytes(self.read_bytes(name), dtype, shape)
        except (KeyError, NotImplementedError):
            raise Unsupported(f"the gguf package can't decode the type of {name} in {self.path}") from None

    def iter_output(self, replaced: Mapping[str, EncodedTensor], strings: Mapping[str, str]) -> Iterator[bytes]:
        """The bytes of one file that has the `replaced` tensors, and the metadata `strings` too."""
        specs = {
            name: (replaced[name].dtype if name in replaced else location.dtype, location.shape)
            for name, location in self.tensors.items()
        }
        yield self.header.build_variant(specs, {**dict.fromkeys(_SPLIT_KEYS), **strings})
        for name in self.tensors:
            yield (data := replaced[name].data if name in replaced else self.read_bytes(name))
            yield bytes(-len(data) % self.header.alignment)
