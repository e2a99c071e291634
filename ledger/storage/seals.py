"""Seals: anything derived from weights is saved with its own digest and a fingerprint of those weights.

A sealed value is a safetensors file followed by the SHA-256 of that file.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import TensorSpec, serialize

from ledger.core.numerics import arrays
from ledger.core.numerics.arrays import Array
from ledger.core.segments import Json
from ledger.core.signed import FORMAT, require_known_format
from ledger.errors import FormatError, SealError, UsageError
from ledger.formats.safetensors import SafetensorsFormat
from ledger.utils.content import Buffer, Bytes, get_file_range
from ledger.utils.durable import write_file

_METADATA_KEY = "weightledger.seal"


@dataclass(frozen=True)
class Sealed:
    """The result of `unseal`: arrays, their metadata, and the fingerprint of the weights that they came from."""

    arrays: dict[str, Array]
    meta: Json
    fingerprint: str


def seal(values: Mapping[str, Any], fingerprint: str, meta: Json | None = None) -> bytes:
    """Serialize values derived from weights, with a checksum and the weights' fingerprint.

    Args:
        values: Arrays or torch tensors by name.
        fingerprint: Identifies the weights, as from `State.fingerprint`.
        meta: JSON values to keep with them.

    Returns:
        The sealed bytes.

    Raises:
        UsageError: A value isn't an array, or is named `__metadata__`.
    """
    if "__metadata__" in values:
        raise UsageError("values can't have the name __metadata__, which safetensors reserves")
    stored = {name: arrays.array_to_bytes(value) for name, value in values.items()}
    label = json.dumps({"format": FORMAT, "fingerprint": fingerprint, "meta": meta or {}})
    # `stored` keeps each buffer alive while the library reads it by address.
    specs = {
        name: TensorSpec(
            dtype=arrays.NUMPY_DTYPES[dtype].name,
            shape=shape,
            data_ptr=np.frombuffer(data, np.uint8).ctypes.data,
            data_len=len(data),
        )
        for name, (data, dtype, shape) in stored.items()
    }
    body: bytes = serialize(specs, {_METADATA_KEY: label})
    return body + hashlib.sha256(body).digest()


def unseal(data: Buffer, fingerprint: str | None) -> Sealed:
    """Check and parse a sealed value.

    Args:
        data: The result of `seal`.
        fingerprint: The expected fingerprint, or None to accept any.

    Returns:
        The arrays, metadata and fingerprint.

    Raises:
        SealError: `data` is damaged, or has another fingerprint.
    """
    body = memoryview(data if isinstance(data, bytearray) else bytearray(data))
    body, digest = body[:-32], body[-32:]
    try:
        if hashlib.sha256(body).digest() != digest:
            raise FormatError
        header = SafetensorsFormat().read_header(Bytes(body), len(body), "a seal")
        label = json.loads((header.metadata or {})[_METADATA_KEY])
    except (FormatError, KeyError, ValueError):
        raise SealError("the sealed data is damaged or was never sealed: its digest is wrong or missing") from None
    require_known_format(label, "the sealed data")
    if fingerprint not in (None, label["fingerprint"]):
        raise SealError(
            f"the sealed data was derived from other weights: its fingerprint is {label['fingerprint'][:12]}, "
            f"and these have {str(fingerprint)[:12]}"
        )
    values = {
        name: arrays.array_from_bytes(body[location.start :][: location.size], location.dtype, location.shape)
        for name, location in header.locations.items()
    }
    return Sealed(values, label["meta"], label["fingerprint"])


def load_or_compute(path: Path, fingerprint: str, compute: Callable[[], tuple[Mapping[str, Any], Json]]) -> Sealed:
    """The value sealed at `path`. If it is absent, damaged or from other weights, it is computed again."""
    with suppress(FileNotFoundError, SealError):
        return unseal(get_file_range(path).read_all(), fingerprint)
    values, meta = compute()
    data = seal(values, fingerprint, meta)
    with suppress(OSError):  # A read-only directory or a full disk only prevents caching.
        path.parent.mkdir(exist_ok=True)
        write_file(path, [data])
    return unseal(data, fingerprint)
