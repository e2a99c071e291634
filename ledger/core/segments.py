"""The segments of a file, tensors and blobs, and the differences between them."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ledger.core.dtypes import ALL_DTYPES, count_bits
from ledger.errors import IntegrityError

Json = dict[str, Any]
DIGEST_PATTERN = re.compile("[0-9a-f]{64}")
_MODEL_PREFIX = re.compile(r"^[A-Za-z_]+\.(?=[^.]*[^.\d][^.]*\.)")
"""A task head's name for its base model, such as `transformer.` in `transformer.h.0.ln_1.weight`."""


def compute_sha256(data: bytes | bytearray | memoryview) -> str:
    """Return the SHA-256 of `data` in lower-case hex."""
    return hashlib.sha256(data).hexdigest()


@lru_cache(maxsize=1024)
def _count_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return count_bits(dtype, shape) // 8


def _require_valid_fields(file: str, name: str, digest: str, counts: Iterable[int], others_valid: bool) -> None:
    """A signature shows who wrote a change, not that it makes sense."""
    is_text = type(file) is str and type(name) is str and (name.isascii() or not re.search("[\ud800-\udfff]", name))
    if not (
        others_valid and is_text and DIGEST_PATTERN.fullmatch(digest) and all(type(n) is int and n >= 0 for n in counts)
    ):
        raise IntegrityError(f"the description of {name or file!r} is malformed")


@dataclass(frozen=True)
class Tensor:
    """A stored tensor's file, name, dtype and shape, and the SHA-256 of its bytes."""

    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    sha256: str

    @classmethod
    def from_json(cls, file: str, name: str, fields: Json) -> "Tensor":
        dtype, shape, digest = fields["dtype"], tuple(fields["shape"]), fields["sha256"]
        _require_valid_fields(file, name, digest, shape, dtype in ALL_DTYPES)
        return cls(file, name, dtype, shape, digest)

    def to_json(self) -> Json:
        return {"dtype": self.dtype, "shape": list(self.shape), "sha256": self.sha256}

    @property
    def size(self) -> int:
        return _count_bytes(self.dtype, self.shape)

    @property
    def value(self) -> tuple[str, tuple[int, ...], str]:
        """What makes two tensors the same, whatever they are called."""
        return self.dtype, self.shape, self.sha256

    @property
    def row(self) -> tuple[str, str, tuple[int, ...], str]:
        return self.name, self.dtype, self.shape, self.sha256

    def __str__(self) -> str:
        return f"tensor {self.name} in {self.file}"


@dataclass(frozen=True)
class Blob:
    """The bytes of a file that aren't tensors: a checkpoint file's header, or all of any other file."""

    file: str
    size: int
    sha256: str
    is_header: bool
    name = None

    @classmethod
    def from_json(cls, file: str, fields: Json) -> "Blob":
        _require_valid_fields(file, "", fields["sha256"], [fields["size"]], type(fields["header"]) is bool)
        return cls(file, fields["size"], fields["sha256"], fields["header"])

    def to_json(self) -> Json:
        return {"size": self.size, "sha256": self.sha256, "header": self.is_header}

    def __str__(self) -> str:
        return f"the header of {self.file}" if self.is_header else f"file {self.file}"


Segment = Tensor | Blob
Location = tuple[str, str | None]
"""A file and a tensor's name in it, or None for its blob."""


@dataclass(frozen=True)
class Difference:
    """A location whose segment differs between two states. Absence is None.

    A tensor that moved to another shard under its name is one difference, whose `before` is in another file.
    So is one that gained or lost a prefix such as `transformer.`, whose `before` has another name.
    """

    file: str
    name: str | None
    before: Segment | None
    after: Segment | None

    @classmethod
    def from_json(cls, fields: Json) -> "Difference":
        return cls(*cls._parse(fields))

    @staticmethod
    def _parse(fields: Json) -> tuple[str, str | None, Segment | None, Segment | None]:
        def parse_segment(file: str, name: str | None, segment: Json | None) -> Segment | None:
            if segment is None:
                return None
            return Blob.from_json(file, segment) if name is None else Tensor.from_json(file, name, segment)

        file: str = fields["file"]
        name = fields.get("name")
        if fields["before"] is None and fields["after"] is None:
            raise IntegrityError("a change with neither side is malformed")
        old_name = None if name is None else fields.get("renamed_from", name)
        if (old_name is None) != (name is None):
            raise IntegrityError(f"renamed_from of {name} is malformed")
        before = parse_segment(fields.get("moved_from", file), old_name, fields["before"])
        return file, name, before, parse_segment(file, name, fields["after"])

    def to_json(self) -> Json:
        fields: Json = {"file": self.file} if self.name is None else {"file": self.file, "name": self.name}
        if self.before and self.before.file != self.file:
            fields["moved_from"] = self.before.file
        if self.before and self.before.name != self.name:
            fields["renamed_from"] = self.before.name
        return fields | {"before": self.before and self.before.to_json(), "after": self.after and self.after.to_json()}

    @property
    def location(self) -> Location:
        return self.file, self.name

    def invert(self) -> "Difference":
        file, name = (self.before.file, self.before.name) if self.before else self.location
        return Difference(file, name, self.after, self.before)

    def split_move(self) -> list["Difference"]:
        """This difference, or for a move its removal and its creation."""
        if self.before is None or (self.before.file, self.before.name) == self.location:
            return [self]
        return [Difference(self.before.file, self.before.name, self.before, None), replace(self, before=None)]


def pair_moves(differences: list[Difference]) -> list[Difference]:
    """Join each removed tensor with the created one that it became."""
    removed = [item for item in differences if item.name is not None and item.after is None]
    created = [item for item in differences if item.name is not None and item.before is None]
    origins: dict[Location, Difference] = {}

    def get_key(difference: Difference, same_directory: bool, strip_prefix: bool) -> tuple[str, str]:
        name = difference.name or ""
        return difference.file.rpartition("/")[0] * same_directory, _MODEL_PREFIX.sub(
            "", name
        ) if strip_prefix else name

    # The components of a pipeline repeat names, so a match in the same directory comes first.
    for same_directory, strip_old, strip_new in (
        (True, False, False),
        (True, False, True),
        (True, True, False),
        (False,) * 3,
    ):
        if not (removed and created):
            break
        candidates = {get_key(item, same_directory, strip_old): item for item in removed}
        for item in created:
            if origin := candidates.pop(get_key(item, same_directory, strip_new), None):
                origins[item.location] = origin
        matched = {origin.location for origin in origins.values()}
        removed, created = (
            [item for item in removed if item.location not in matched],
            [item for item in created if item.location not in origins],
        )
    matched = {origin.location for origin in origins.values()}
    unmatched = (item for item in differences if item.location not in matched)
    return [
        replace(item, before=origins[item.location].before) if item.location in origins else item for item in unmatched
    ]


def split_moves(differences: Iterable[Difference]) -> Iterator[Difference]:
    """The inverse of `pair_moves`: each result concerns one location."""
    return (part for difference in differences for part in difference.split_move())
