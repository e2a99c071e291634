"""Attention over prefix trees, and over a batch of texts that grow by a token at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surgery.runtime.sequences.prefix_tree import BLOCK_SIZE, BatchLayout, Nodes, PrefixTree

# (layer, queries [N, heads, size], keys and values [N, key heads, size], the model's options) -> [N, heads, size]
Attention = Callable[[int, Tensor, Tensor, Tensor, Mapping[str, Any]], Tensor]


@dataclass
class PrefixCache:
    """Attention keys and values of some nodes, by layer: written by one pass and read by later ones."""

    nodes: Nodes  # ascending
    layers: dict[int | None, tuple[Tensor, ...]] = field(default_factory=dict)


class TreeAttention:
    """Each node attends to its ancestors, whether they are in this pass or in `read_cache`."""

    def __init__(
        self, layout: BatchLayout, read_cache: PrefixCache | None = None, write_cache: PrefixCache | None = None
    ) -> None:
        self.layout, self._read_cache, self._write_cache = layout, read_cache, write_cache
        self._masks: dict[int | None, Tensor] = {}
        if read_cache:
            self._read_indices = torch.from_numpy(np.searchsorted(read_cache.nodes, layout.cached_nodes)).to(
                layout.tokens.device
            )
        if write_cache:
            self._write_indices = layout.get_indices(write_cache.nodes)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> Tensor:
        key, value = self.exchange_states(layer, key, value)
        visible = self.layout.visible
        key, value = (states.index_select(0, visible.flatten()).unflatten(0, visible.shape) for states in (key, value))
        mask = self._get_mask(options.get("sliding_window"), query.dtype)
        return _compute_attention(query.unflatten(0, (-1, BLOCK_SIZE)), key, value, mask, options).flatten(0, 1)

    def exchange_states(self, layer: int | None, *states: Tensor) -> tuple[Tensor, ...]:
        """Write the pass's `states` [N, ...] to `write_cache`, and append those of `layout.cached_nodes` to each."""
        if self._write_cache:
            self._write_cache.layers[layer] = tuple(part[self._write_indices] for part in states)
        if not self._read_cache:
            return states
        pairs = zip(states, self._read_cache.layers[layer], strict=True)
        return tuple(torch.cat([part, cached.index_select(0, self._read_indices)]) for part, cached in pairs)

    def _get_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            distance = self.layout.distance[:, None]
            is_masked = (distance < 0) | (distance >= window) if window else distance < 0
            self._masks[window] = torch.zeros_like(distance, dtype=dtype).masked_fill_(is_masked, -torch.inf)
        return self._masks[window]


class IncrementalAttention:
    """Continues the rows of a prefix tree, whose keys and values are in `cache`, by up to `max_tokens` passes."""

    def __init__(self, cache: PrefixCache, tree: PrefixTree, max_tokens: int, device: torch.device) -> None:
        # Rows are padded on the left, so that each pass writes one column.
        length = int(tree.lengths.max())
        padding = length - tree.lengths
        positions = (np.arange(length + max_tokens) - padding[:, None]).clip(0, tree.lengths[:, None] - 1)
        nodes = torch.from_numpy(np.take_along_axis(tree.paths, positions, 1)).to(device)
        # Each layer leaves `cache` as it is copied, so that the two never exist in full together.
        self._layers = {layer: [states[nodes] for states in cache.layers.pop(layer)] for layer in list(cache.layers)}
        self._padding, self._end = torch.from_numpy(padding).to(device), length

    def select_rows(self, rows: Sequence[int]) -> None:
        """Drop all other rows."""
        indices = torch.tensor(rows, device=self._padding.device)
        self._padding = self._padding[indices]
        for pair in self._layers.values():
            pair[:] = [states[indices] for states in pair]

    def advance(self) -> Tensor:
        """Start the next pass, and return the position of each row's new token."""
        self._end += 1
        return self._end - 1 - self._padding

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> Tensor:
        keys, values = self._layers[layer]
        keys[:, self._end - 1], values[:, self._end - 1] = key, value
        start = max(0, self._end - (options.get("sliding_window") or self._end))
        is_padding = torch.arange(start, self._end, device=query.device) < self._padding[:, None, None, None]
        mask = torch.zeros_like(is_padding, dtype=query.dtype).masked_fill_(is_padding, -torch.inf)
        window = slice(start, self._end)
        return _compute_attention(query[:, None], keys[:, window], values[:, window], mask, options)[:, 0]


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Mapping[str, Any]
) -> Tensor:
    """Attention on tensors laid out [batch, tokens, heads, size]."""
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    scale, softcap = options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap")
    sinks = options.get("s_aux")
    # On blocks this small, the fused kernel's backward pass takes eight times as long as plain products do.
    if not (softcap or sinks is not None or torch.is_grad_enabled()):
        fused = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        return fused.transpose(1, 2)
    # The heads that share keys and values count as more queries of one head.
    scores = (query.reshape(*key.shape[:2], -1, query.shape[-1]) @ key.mT).view(*query.shape[:3], -1)
    scores = torch.tanh(scores.float() * (scale / softcap)) * softcap if softcap else scores * scale
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1)
    if sinks is not None:  # A sink is one more logit for each head, with a value of zero.
        weights = weights * torch.sigmoid(scores.float().logsumexp(-1, True) - sinks.to(scores.device)[:, None, None])
    weights = weights.to(value.dtype)
    output: Tensor = weights.view(*key.shape[:2], -1, key.shape[2]) @ value
    return output.view(*query.shape[:3], -1).transpose(1, 2)
