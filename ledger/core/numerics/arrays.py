"""Stored bytes as NumPy arrays, and arrays as stored bytes."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ledger.core.dtypes import DTYPES
from ledger.errors import UsageError
from ledger.utils.content import Buffer

Array = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    stored: np.dtype(getattr(ml_dtypes, name, name)) for stored, (_, name) in DTYPES.items() if name
}
_STORED_DTYPES = {name: stored for stored, (_, name) in DTYPES.items() if name}

# glibc keeps as much freed memory as twice the largest block freed so far. With less than this, the temporaries of
# every block of a tensor would be returned to the kernel and faulted in again, which can double the arithmetic's time.
np.empty(16 << 20, np.uint8)


def array_from_bytes(data: Buffer, dtype: str, shape: Sequence[int]) -> Array:
    """Return a view of `data` with the stored `dtype` and `shape`. A packed dtype gives its bytes, as uint8."""
    return (
        np.frombuffer(data, NUMPY_DTYPES[dtype]).reshape(shape)
        if dtype in NUMPY_DTYPES
        else np.frombuffer(data, np.uint8)
    )


def convert_to_torch(array: Array, torch: ModuleType) -> Any:
    """A tensor that shares the memory of `array`. `torch.from_numpy` rejects bfloat16 and float8, so bytes cross."""
    if getattr(torch, "__name__", None) != "torch":
        raise UsageError(f"framework must be the torch module or None, got {torch!r}")
    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(view_bytes(array), dtype=dtype).reshape(array.shape)


def view_bytes(array: Array) -> memoryview:
    """Return the bytes of `array` in C order. A contiguous array isn't copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def array_to_bytes(values: Any) -> tuple[memoryview, str, tuple[int, ...]]:
    """Return the stored bytes, dtype and shape of an array or torch tensor. Raises UsageError for other `values`."""
    dtype = _STORED_DTYPES.get(str(getattr(values, "dtype", "")).removeprefix("torch."))
    if dtype is None:
        type_name = getattr(values, "dtype", type(values).__name__)
        raise UsageError(f"can't store values of type {type_name}: give a NumPy array or a torch tensor")
    shape = tuple(values.shape)
    if hasattr(values, "detach"):
        # NumPy can't take bfloat16 or float8 from torch, so they cross as bytes. A bool tensor's `byte()` names uint8.
        flat = values.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        as_bytes = flat.new_empty(0).bool().byte()
        values = (flat.new_empty(len(flat)).copy_(flat).view(as_bytes.dtype) if len(flat) else as_bytes).numpy()
    return view_bytes(values), dtype, shape
