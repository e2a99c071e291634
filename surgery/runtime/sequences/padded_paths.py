"""A prefix tree's nodes as a batch of rows, for models whose token mixing isn't standard attention."""

import numpy as np
import torch
from torch import Tensor

from surgery.runtime.sequences.attention import TreeAttention


class PaddedPaths:
    """The paths from the root to each leaf of one pass, padded on the right, where a causal model ignores padding.

    A *cell* is a position in that batch. The pass's N nodes are followed by its cached ancestors, and a node has a cell
    in every row that runs through it. A `PrefixCache` holds each layer's input here, in place of keys and values.

    Attributes:
        tokens: [rows, length]
    """

    def __init__(self, attention: TreeAttention, tokens: Tensor) -> None:
        self._attention, layout = attention, attention.layout
        self.node_count = len(layout.padded)
        ancestors = layout.ancestors[: len(layout.nodes)]
        paths = ancestors[~np.isin(layout.nodes, ancestors[ancestors != layout.nodes[:, None]])]
        # In a square batch, the shape [length, rows] couldn't be told from [rows, length].
        paths = np.pad(paths, ((0, 0), (0, int(len(paths) == paths.shape[1]))), constant_values=-1)
        sources = np.where(
            np.isin(paths, layout.cached_nodes),
            self.node_count + np.searchsorted(layout.cached_nodes, paths),
            np.searchsorted(layout.nodes, paths),
        )
        used_cells = np.flatnonzero(paths >= 0)
        cells = np.zeros(self.node_count + len(layout.cached_nodes), np.int64)
        nodes, first = np.unique(sources.flat[used_cells], return_index=True)
        cells[nodes] = used_cells[first]
        self.shape = torch.Size(paths.shape)
        self._sources, self._cells = (torch.from_numpy(array).to(tokens.device) for array in (sources.ravel(), cells))
        self.tokens = self.to_cells(*attention.exchange_states(None, tokens))

    def to_nodes(self, states: Tensor) -> Tensor:
        """[N + cached nodes, size], from states [rows, length, size] or [cells, size]."""
        return states.flatten(0, -2).index_select(0, self._cells.to(states.device))

    def to_cells(self, states: Tensor) -> Tensor:
        """[rows, length, ...], from states [N + cached nodes, ...]."""
        cells: Tensor = states.index_select(0, self._sources.to(states.device)).unflatten(0, self.shape)
        return cells

    def select_nodes(self, states: Tensor, indices: Tensor) -> Tensor:
        """[indices, size], from states [rows, length, size]."""
        return states.flatten(0, -2).index_select(0, self._cells[indices].to(states.device))

    def exchange_inputs(self, layer: int, states: Tensor) -> Tensor:
        """A layer's input [rows, length, hidden], from `states` [N, hidden] and the cache."""
        return self.to_cells(*self._attention.exchange_states(layer, states))
