"""Forward passes that end as soon as the requested activations exist."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from surgery.runtime.modes import use_mode


class StopForward(Exception):
    """Raised inside a model to end its forward pass."""


@torch.no_grad()
def capture_activations(
    model: Any, tokens: Tensor, *, inputs: Iterable[nn.Module] = (), outputs: Iterable[nn.Module] = ()
) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """Run `model` on `tokens` [rows, length] in evaluation mode, no further than needed.

    Returns:
        The first argument of each module in `inputs`, and the first result of each in `outputs`, by module.
    """
    inputs, outputs = set(inputs), set(outputs)
    captured_inputs: dict[nn.Module, Tensor] = {}
    captured_outputs: dict[nn.Module, Tensor] = {}

    def store(captured: dict[nn.Module, Tensor], module: nn.Module, value: Any) -> None:
        captured[module] = value if isinstance(value, Tensor) else value[0]
        if (len(captured_inputs), len(captured_outputs)) == (len(inputs), len(outputs)):
            raise StopForward

    with ExitStack() as hooks, use_mode(model, training=False), suppress(StopForward):
        for module in inputs:
            hooks.enter_context(module.register_forward_pre_hook(lambda m, args: store(captured_inputs, m, args)))
        for module in outputs:
            hooks.enter_context(module.register_forward_hook(lambda m, _, result: store(captured_outputs, m, result)))
        model(tokens.to(model.device), use_cache=False)
    return captured_inputs, captured_outputs
