"""Select the modules that an instrument measures, in any torch model."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ledger import UsageError
from surgery.toolkit import (
    ArchitectureAdapter,
    GraftLayer,
    Site,
    create_adapter,
    require_context_length,
    split_windows,
    use_fast_kernels,
    use_mode,
)

Patterns = str | Sequence[str]
"""Names as `named_modules` gives them. `*` matches any characters except a dot."""
Inputs = Tensor | Callable[[Any], object]
"""A tensor to call the model on, or a function that takes the model and runs it."""

_DECODER_LAYER_BASE_CLASS = "GradientCheckpointingLayer"


def is_language_model(model: nn.Module) -> bool:
    return hasattr(model, "get_decoder")


def is_decoder_layer(module: nn.Module) -> bool:
    return any(base.__name__ == _DECODER_LAYER_BASE_CLASS for base in type(module).__mro__)


def find_sites(model: nn.Module, modules: Patterns = (), blocks: Patterns = ()) -> list[Site]:
    """The matching modules. With no patterns, a language model's attention, FFN and graft modules."""
    by_name = dict(model.named_modules(remove_duplicate=False))
    if not modules and not blocks:
        return [Site(name, by_name[name], False) for name in _list_residual_writers(model)]
    block_names = match_names(by_name, blocks)
    selected = {*match_names(by_name, modules), *block_names}
    return [
        Site(name, module, name in block_names or is_decoder_layer(module))
        for name, module in by_name.items()
        if name in selected
    ]


def match_names(by_name: dict[str, nn.Module], patterns: Patterns) -> list[str]:
    matches = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        names = [name for name in by_name if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)]
        if not names:
            raise UsageError(f"no module is named {pattern}: the first names are {', '.join(list(by_name)[1:8])}")
        matches += names
    return matches


def require_adapter(model: nn.Module) -> ArchitectureAdapter:
    if not is_language_model(model):
        raise UsageError("specify `modules` or `blocks`: only a transformers language model has defaults")
    return create_adapter(model)


def _list_residual_writers(model: nn.Module) -> list[str]:
    names, adapter = [], require_adapter(model)
    grafts = [(name, module) for name, module in model.named_modules() if isinstance(module, GraftLayer)]
    for layer in adapter.layers:
        names += adapter.list_residual_writers(layer)
        names += [name for name, graft in grafts if graft.stream == layer.path]
    return names


def flatten_positions(state: Tensor, mask: Tensor | None) -> Tensor:
    """[positions, width], where `mask` is true. A `mask` that doesn't have the state's shape is ignored."""
    if mask is not None and mask.shape == state.shape[:-1]:
        return state[mask.to(state.device, torch.bool)].float()
    return state.reshape(-1, state.shape[-1]).float()


def add_to_totals[Key](totals: dict[Key, Tensor], key: Key, first: Tensor, second: Tensor) -> None:
    """Accumulate (sum of `first`, sum of `second`, position count) of two quantities [positions] in `totals[key]`."""
    totals[key] = totals.get(key, 0) + torch.tensor([float(first.sum()), float(second.sum()), len(first)]).double()


def run_model(model: Any, inputs: Inputs, mask: Tensor | None = None) -> None:
    with torch.no_grad(), use_mode(model, training=False), use_fast_kernels(model):
        if not isinstance(inputs, Tensor):
            inputs(model)
        elif is_language_model(model):
            if inputs.ndim != 2 or (mask is not None and mask.shape != inputs.shape):
                shapes = f"{list(inputs.shape)}" + ("" if mask is None else f" and {list(mask.shape)}")
                raise UsageError(f"`inputs` must be tokens [rows, length], and `mask` of the same shape, not {shapes}")
            require_context_length(model, inputs.shape[1])
            for batch in split_windows(inputs) if mask is None else [inputs]:
                padding = {} if mask is None else {"attention_mask": mask.to(model.device)}
                model.get_decoder()(batch.to(model.device), use_cache=False, **padding)  # No logits are needed.
        else:
            model(inputs)
