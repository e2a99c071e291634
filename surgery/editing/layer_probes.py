"""Properties of a model's layers that decide an edit's defaults, found by running a few tokens."""

import numpy as np
import torch
from torch import Tensor

from surgery.editing.context import EditContext
from surgery.runtime.experts import Keys, RoutedKeys
from surgery.runtime.runner import FfnHook, ForwardPass
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree

_PROBE_TOKENS = (5, 9, 14)


def count_active_blocks(context: EditContext, layer: int) -> int:
    """The number of experts that a token is routed to, or 1 for a dense FFN or a shared expert."""
    counts = [1]

    def record_count(index: int, keys: Keys, values: Tensor) -> Tensor:
        if index == layer and isinstance(keys, RoutedKeys):
            counts.append(keys.experts.shape[1])
        return values

    if len(context.get_down(layer).blocks) > 1:
        _run_probe(context, record_count, stop=layer)
    return counts[-1]


@torch.enable_grad()
def select_read_layers(context: EditContext) -> list[int]:
    """The FFN layers, less those whose output no later token reads because the layers above reuse earlier keys."""
    if context.exact.can_skip_layers:
        return context.ffn_layers
    scales = torch.ones(len(context.adapter.layers), device=context.exact.device, requires_grad=True)
    logits = _run_probe(context, lambda layer, _, values: torch.cat([values[:1] * scales[layer], values[1:]]))
    gradients = torch.autograd.grad(logits.max(), scales)[0]
    return [layer for layer in context.ffn_layers if gradients[layer]] or context.ffn_layers


def _run_probe(context: EditContext, hook: FfnHook, stop: int | None = None) -> Tensor:
    layout = PrefixTree([_PROBE_TOKENS]).build_layout(np.arange(len(_PROBE_TOKENS)), context.exact.device)
    forward_pass = ForwardPass.from_tree(TreeAttention(layout), ffn_hook=hook, stop=stop)
    return context.exact.run(forward_pass, layout.get_indices(layout.nodes[-1:]))
