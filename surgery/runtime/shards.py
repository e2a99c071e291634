"""Arithmetic on a weight that is held whole, or as a `DTensor` of which each rank has one shard.

Activations are always whole and equal on every rank, so every rank must make the same calls in the same order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surgery.runtime.distributed import translate_connection_errors


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # Importing `DTensor` takes a second, and one process has no use for it.


def get_local(tensor: Any) -> Tensor:
    """This rank's part of `tensor`, as a view."""
    local: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return local


def gather_whole(tensor: Any) -> Tensor:
    with translate_connection_errors():
        whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole


def copy_into(destination: Any, values: Tensor) -> None:
    """Overwrite `destination`, or this rank's part of it, with the whole `values`. No rank is contacted."""
    if (dim := _get_sharded_dim(destination)) is not None:
        values = _select_shard(values, dim, destination.device_mesh)
    get_local(destination).copy_(values)


def multiply_shards(x: Tensor, matrix: Any, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`multiply(x, matrix)`, which stands for `x @ matrix.T`, with each rank computing the part of its own shard."""
    if (dim := _get_sharded_dim(matrix)) is None:
        return multiply(x, get_local(matrix))
    if dim == 0:
        return _gather_columns(multiply(x, get_local(matrix)), len(matrix), matrix.device_mesh)
    partial_sum = multiply(_select_shard(x, -1, matrix.device_mesh).contiguous(), get_local(matrix)).contiguous()
    with translate_connection_errors():
        torch.distributed.all_reduce(partial_sum, group=matrix.device_mesh.get_group())
    return partial_sum


def select_rows(matrix: Any, indices: Tensor) -> Tensor:
    """`matrix[indices]`, whole."""
    if _get_sharded_dim(matrix) == matrix.ndim - 1:
        return _gather_columns(get_local(matrix)[indices], matrix.shape[-1], matrix.device_mesh)
    return gather_whole(matrix)[indices]


def _get_sharded_dim(tensor: Any) -> int | None:
    return tensor.placements[0].dim % tensor.ndim if is_sharded(tensor) and tensor.placements[0].is_shard() else None


def _select_shard(values: Tensor, dim: int, mesh: Any) -> Tensor:
    return values.chunk(mesh.size(), dim)[int(mesh.get_local_rank())]


def _gather_columns(columns: Tensor, column_count: int, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(*columns.shape[:-1], column_count, device="meta")
    if not whole.numel():
        return columns.new_empty(whole.shape)
    placements = [Shard(columns.ndim - 1)]
    sharded = DTensor.from_local(columns.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride())
    return gather_whole(sharded).contiguous()
