"""Run any torch model with its frozen matrix products on the fastest kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from surgery.architectures.components import Projection
from surgery.runtime.budget import get_packed_size
from surgery.runtime.numerics.kernels import FrozenLinear
from surgery.runtime.numerics.upcast import has_float32_calls


@contextmanager
def use_fast_kernels(model: nn.Module, *, pack: bool = False) -> Iterator[None]:
    """The modules, their hooks and the precision stay as they are: only the order of summation differs.

    `pack` makes a second copy of the weights that multiplies a little faster, which pays only over many passes.
    """
    patched_modules, pack = [], pack and bool(get_packed_size(model, torch.float32.itemsize))
    for path, module in model.named_modules():
        if "forward" in vars(module):
            continue
        # Pruning and weight norm put a tensor in place of the parameter, and compute it again at each call.
        if type(module) in (nn.Linear, Conv1D) and isinstance(module.weight, nn.Parameter):
            projection = Projection(path, module)
            is_float32 = projection.weight.dtype == torch.float32 or has_float32_calls(module)
            if not is_float32 or any(parameter.requires_grad for parameter in module.parameters()):
                continue
            vars(module)["forward"] = FrozenLinear(projection.matrix, projection.bias, torch.float32, pack).forward
        elif type(module) is NewGELUActivation:
            vars(module)["forward"] = partial(nn.functional.gelu, approximate="tanh")
        else:
            continue
        patched_modules.append(module)
    try:
        yield
    finally:
        for module in patched_modules:
            del vars(module)["forward"]
