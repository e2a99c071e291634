"""Bound what a forward pass saves for its backward pass."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from surgery.runtime.numerics.upcast import use_float32_scope


class ActivationLimit:
    """Runs the layers of one pass of `model`. Once their saved activations near `max_size` bytes, the remaining layers
    save only their inputs, and are run again during the backward pass.

    With `is_approximate`, activations are saved in bfloat16, which is finer than the products of such a pass.
    """

    def __init__(self, model: nn.Module, max_size: int, is_approximate: bool) -> None:
        self._model, self._max_size, self._is_approximate = model, max_size, is_approximate
        self._size = self._layer_size = 0

    def run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._size + self._layer_size <= self._max_size:
            previous_size = self._size
            with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                output = forward(*args, **kwargs)
            self._layer_size = self._size - previous_size
            return output
        context = contextvars.copy_context()

        def run_in_context(*inputs: Any) -> Any:
            # The backward pass calls this after the model's call has ended, and on a GPU from another thread.
            with use_float32_scope(self._model):
                return context.run(forward, *inputs, **kwargs)

        return checkpoint(run_in_context, *args, use_reentrant=False, preserve_rng_state=False)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        saved = tensor.detach()
        if tensor.requires_grad:  # The others are weights and positions, which exist anyway.
            saved = saved.bfloat16() if self._is_approximate and saved.dtype == torch.float32 else saved
            self._size += saved.nbytes
        return saved, tensor.dtype


def _unpack(packed: tuple[Tensor, torch.dtype]) -> Tensor:
    return packed[0].to(packed[1])
