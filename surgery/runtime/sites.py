"""Intercept what a module of any torch model writes to the residual stream."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ledger import UsageError


@dataclass(frozen=True)
class Site:
    name: str
    module: nn.Module
    is_block: bool
    """A block returns the residual stream plus its write. Other modules return the write alone."""

    @contextmanager
    def intercept_output(self, hook: Callable[[Any, Tensor, Tensor | None], Any]) -> Iterator[None]:
        """Call `hook(output, state, residual)`, where `residual` is the input stream that `state` includes, if any.

        It runs before a graft's hook, since a graft isn't part of an FFN's write.
        """
        residuals: list[Any] = []
        # Bloom's attention and FFN modules take a `residual` argument and add it themselves.
        may_take_residual = type(self.module).__module__.startswith("transformers.") and not self.is_block
        parameters = inspect.signature(self.module.forward).parameters if may_take_residual else ()

        def save_residual(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            argument = (dict(zip(parameters, args, strict=False)) | kwargs).get("residual") if parameters else None
            residual = next(iter((*args, *kwargs.values())), None) if self.is_block else argument
            residuals.append(residual.clone() if isinstance(residual, Tensor) else None)  # A block may add in place.

        def call_hook(_module: nn.Module, _args: Any, output: Any) -> Any:
            state, residual = get_state(output, self.name), residuals.pop()
            if self.is_block and (residual is None or residual.shape != state.shape):
                raise UsageError(f"{self.name} isn't a block: its first input and its output differ in shape")
            return hook(output, state, residual)

        with (
            self.module.register_forward_pre_hook(save_residual, with_kwargs=True),
            self.module.register_forward_hook(call_hook, prepend=True),
        ):
            yield


def get_state(output: Any, module_name: str, part: int = 0) -> Tensor:
    """The tensor that a module returns, or item `part` if it returns several."""
    items = output if isinstance(output, tuple | list) else [output]
    state = items[part] if 0 <= part < len(items) else None
    if not isinstance(state, Tensor) or not state.is_floating_point() or not state.ndim:
        raise UsageError(f"{module_name} doesn't return a floating-point tensor" + (f" as item {part}" if part else ""))
    return state
