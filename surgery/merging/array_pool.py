"""Reuses the memory of large arrays. The kernel zeroes each new page, which costs more than a linear merge of it."""

__lazy_modules__ = ["numpy"]

import math
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

_MIN_POOLED_BYTES = 1 << 20  # malloc reuses smaller blocks itself.
_MAX_SIZE_RATIO = 4


class ArrayPool:
    """An array's memory returns to the pool when its last view is gone, and is freed with the pool."""

    def __init__(self) -> None:
        self._free: list[Any] = []
        self._released: deque[Any] = deque()  # A finalizer can run while its thread holds the lock.
        self._lock = threading.Lock()

    def allocate_array(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Like `np.empty`."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        if byte_count < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        buffer = self._acquire_buffer(byte_count)
        # Through the memoryview, every view's base is `owner`. NumPy would otherwise make it `buffer`.
        owner = np.frombuffer(buffer.data, np.uint8, byte_count)
        weakref.finalize(owner, self._released.append, buffer)
        return owner.view(dtype).reshape(shape)

    def _acquire_buffer(self, byte_count: int) -> Any:
        with self._lock:
            while self._released:
                self._free.append(self._released.popleft())
            self._free.sort(key=len)
            for index in range(len(self._free)):
                if byte_count <= len(self._free[index]) <= _MAX_SIZE_RATIO * byte_count:
                    return self._free.pop(index)
            freed_bytes = 0
            while self._free and freed_bytes < byte_count:  # So that idle buffers never add to the peak.
                freed_bytes += len(self._free.pop())
        return np.empty(byte_count, np.uint8)
