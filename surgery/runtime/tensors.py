"""The ledger's arrays and dtypes in torch."""

import numpy as np
import torch
from torch import Tensor

from ledger import DTYPES, Array


def to_torch(array: Array) -> Tensor:
    """A copy with the same dtype. torch can't take bfloat16 or float8 from NumPy, so the values are passed as bytes."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype).reshape(array.shape)


def to_float32(array: Array, device: torch.device) -> Tensor:
    """Stored values in float32, which represents every float16 and bfloat16 value exactly."""
    return torch.from_numpy(np.asarray(array, dtype=np.float32)).to(device)


def get_stored(tensor: Tensor) -> Tensor:
    """What a `Float32View` is a view of, or any other tensor itself."""
    return getattr(tensor, "stored", tensor)


def get_torch_dtype(stored_dtype: str) -> torch.dtype:
    """The torch dtype for a safetensors name such as `BF16`. Packed dtypes are bytes."""
    dtype: torch.dtype = getattr(torch, DTYPES[stored_dtype][1] or "uint8")
    return dtype
