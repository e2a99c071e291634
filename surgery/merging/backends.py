"""Where merge arithmetic runs: NumPy on all cores, or torch on a GPU.

Both give the same bytes, which `verify --deep` relies on. Code that uses a backend keeps to operations that IEEE 754
defines exactly, one at a time, and sums in float64 before it rounds to float32. It never divides by or into a Python
scalar, which torch turns into a multiplication by the reciprocal.
"""

__lazy_modules__ = ["numpy", "surgery.runtime.devices", "torch"]

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

import ledger
from ledger import UsageError, map_parallel
from surgery.merging.array_pool import ArrayPool
from surgery.runtime.devices import resolve_device

type DeviceArray = Any
"""A NumPy array or a torch tensor, according to the backend."""

# NVIDIA, AMD and WSL. Without one, torch isn't imported: that takes longer than a small merge.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Backend:
    """NumPy. `xp` is the array module, and `block_size` the number of values that are processed at a time."""

    device: Any = "cpu"
    block_size = 1 << 18  # The `noise` step has one generator for each block, so its values depend on this.
    _pool: ArrayPool | None = None

    @property
    def xp(self) -> Any:
        return np

    def copy_with_pool(self) -> Self:
        """A copy whose `allocate_array` reuses memory, which it holds for as long as it lives."""
        backend = copy.copy(self)
        backend._pool = ArrayPool()
        return backend

    def allocate_array(self, shape: tuple[int, ...], dtype: str) -> Any:
        """An uninitialised NumPy array in the stored `dtype`."""
        return (self._pool.allocate_array if self._pool else np.empty)(shape, ledger.NUMPY_DTYPES[dtype])

    def from_numpy(self, array: Any) -> DeviceArray:
        return array

    def to_numpy(self, array: DeviceArray) -> Any:
        return array

    def convert(self, array: DeviceArray, dtype: Any) -> DeviceArray:
        """`array` in a dtype of `xp`. It isn't copied if it has that dtype."""
        if dtype is np.float32 and array.dtype == ledger.NUMPY_DTYPES["BF16"]:  # Twice as fast as `astype`.
            return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return np.asarray(array, dtype)

    def store(self, target: Any, values: DeviceArray) -> None:
        """Round `values` into the NumPy array `target`."""
        target[...] = values

    def rank_rows(self, magnitudes: DeviceArray) -> DeviceArray:
        """Each value's rank within its row, from 0. Values are compared in float32, and ties go by index."""
        # Unique integer keys make the vectorised sort stable, and it is several times faster than a stable one.
        columns = np.arange(magnitudes.shape[1])
        keys = np.left_shift(self.convert(magnitudes, np.float32).view(np.int32), 32, dtype=np.int64) | columns
        keys.sort()
        ranks = np.empty(keys.shape, np.int32)
        np.put_along_axis(ranks, keys & 0xFFFFFFFF, columns, 1)
        return ranks

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        def call_without_warnings(item: T) -> R:
            with np.errstate(all="ignore"):
                return function(item)

        return list(map_parallel(call_without_warnings, items))


class TorchBackend(Backend):
    block_size = 1 << 23

    def __init__(self, device: Any) -> None:
        self.device = device

    @property
    def xp(self) -> Any:
        return torch

    def from_numpy(self, array: Any) -> DeviceArray:
        return self._share_memory(np.require(array, requirements=("C", "W"))).to(self.device)

    def to_numpy(self, array: DeviceArray) -> Any:
        return array.cpu().numpy()

    def convert(self, array: DeviceArray, dtype: Any) -> DeviceArray:
        return array.to(dtype)

    def store(self, target: Any, values: DeviceArray) -> None:
        if values.dtype == torch.float64:  # The libraries differ in whether they round through float32.
            target[...] = self.to_numpy(values)
        else:
            shared = self._share_memory(target)
            shared.copy_(values.to(shared.dtype))

    def rank_rows(self, magnitudes: DeviceArray) -> DeviceArray:
        return magnitudes.float().argsort(dim=1, stable=True).argsort(dim=1)

    @staticmethod
    def _share_memory(array: Any) -> DeviceArray:
        """torch can't take bfloat16 or uint16 from NumPy, so the values are passed as bytes."""
        as_bytes = torch.from_numpy(array.reshape(-1).view(np.uint8))
        return as_bytes.view(getattr(torch, array.dtype.name)).reshape(array.shape)


CPU_BACKEND = Backend()


def select_backend(device: Any = None) -> Backend:
    """The backend for a torch device or its name. None selects CUDA if it is available.

    Raises:
        UsageError: `device` doesn't exist, or is neither the CPU nor one CUDA device.
    """
    if str(device) == "cpu" or (device is None and not any(map(os.path.exists, _GPU_DEVICE_FILES))):
        return CPU_BACKEND
    resolved = resolve_device(device)
    if not isinstance(resolved, torch.device) or resolved.type not in ("cpu", "cuda"):
        raise UsageError(f"device is {device}, and a merge runs on one of cpu, cuda or cuda:N")
    return CPU_BACKEND if resolved.type == "cpu" else TorchBackend(resolved)
