"""Many token rows as one prefix tree, so that a shared prefix is computed once and nothing is padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Nodes = NDArray[np.int64]

# Attention is computed for this many neighbouring nodes at a time, over the union of their ancestors.
BLOCK_SIZE = 16


@dataclass(frozen=True)
class BatchLayout:
    """The nodes of a prefix tree in one forward pass. N is their number, rounded up to whole blocks."""

    nodes: Nodes  # ascending
    padded: Nodes  # [N]
    tokens: Tensor  # [N]
    positions: Tensor  # [N]
    ancestors: Nodes  # [N, depth], the path from the root to each node, then -1
    cached_nodes: Nodes  # ancestors that aren't in the pass: their attention keys and values come from an earlier one
    visible: Tensor  # [blocks, K], indices into the pass's N nodes followed by the cached ones
    distance: Tensor  # [blocks, BLOCK, K], how far back each visible node is, or -1 where it isn't an ancestor

    def get_indices(self, nodes: Nodes) -> Tensor:
        """The indices of these nodes in the pass."""
        return torch.from_numpy(np.searchsorted(self.nodes, nodes)).to(self.tokens.device)


class PrefixTree:
    """Token rows merged by their common prefixes. Nodes are numbered depth first.

    With `branch_points[i] = (position, owner)`, row i shares nodes from there on only with that owner's rows.
    """

    def __init__(self, rows: Sequence[Sequence[int]], branch_points: Sequence[tuple[int, int]] | None = None) -> None:
        keyed_rows = [list(row) for row in rows]
        for row, (position, owner) in zip(keyed_rows, branch_points or (), strict=False):
            row[position] += (owner + 1) << 32
        self.lengths = np.array([len(row) for row in rows], dtype=np.int64)
        self.paths = np.full((len(rows), self.lengths.max()), -1, dtype=np.int64)  # [row, position] -> node
        tokens: list[int] = []
        positions: list[int] = []
        first_row: list[int] = []
        previous: list[int] = []
        path: list[int] = []
        for row_index in sorted(range(len(rows)), key=keyed_rows.__getitem__):
            row, shared_length = keyed_rows[row_index], 0
            for token, previous_token in zip(row, previous, strict=False):
                if token != previous_token:
                    break
                shared_length += 1
            path[shared_length:] = range(len(tokens), len(tokens) + len(row) - shared_length)
            tokens += rows[row_index][shared_length:]
            positions += range(shared_length, len(row))
            first_row += [row_index] * (len(row) - shared_length)
            self.paths[row_index, : len(row)] = path
            previous = row
        self.tokens, self.positions = np.array(tokens, dtype=np.int64), np.array(positions, dtype=np.int64)
        self._first_row = np.array(first_row, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.tokens)

    def get_nodes(self, rows: Nodes, starts: Nodes | int = 0) -> Nodes:
        """The nodes of these rows from their `starts` to their ends, row after row."""
        paths = self.paths[rows]
        nodes: Nodes = paths[(np.arange(paths.shape[1]) >= np.reshape(starts, (-1, 1))) & (paths >= 0)]
        return nodes

    def build_layout(self, nodes: Nodes, device: torch.device) -> BatchLayout:
        """Lay out these nodes, which must be ascending."""
        # The last block is filled with copies of the last node, which nothing reads.
        padded = np.pad(nodes, (0, -len(nodes) % BLOCK_SIZE), mode="edge")
        positions = self.positions[padded]
        depth = int(positions.max()) + 1
        ancestors = np.where(np.arange(depth) <= positions[:, None], self.paths[self._first_row[padded], :depth], -1)
        paths = ancestors.reshape(-1, BLOCK_SIZE, depth)

        unions = [np.unique(block[block >= 0]) for block in paths]
        visible_nodes = np.full((len(unions), max(map(len, unions))), nodes[0])
        is_used = np.zeros(visible_nodes.shape, dtype=bool)
        for block, union in enumerate(unions):
            visible_nodes[block, : len(union)], is_used[block, : len(union)] = union, True
        depths = np.minimum(self.positions[visible_nodes], depth - 1)[:, None, :]
        ancestor = (np.take_along_axis(paths, depths, axis=2) == visible_nodes[:, None, :]) & is_used[:, None, :]
        distance = np.where(ancestor, positions.reshape(-1, BLOCK_SIZE, 1) - depths, -1)

        cached_nodes = np.setdiff1d(visible_nodes, nodes)
        visible = np.where(
            np.isin(visible_nodes, cached_nodes),
            len(padded) + np.searchsorted(cached_nodes, visible_nodes),
            np.searchsorted(nodes, visible_nodes),
        )
        tokens, position_ids, indices, distances = (
            torch.from_numpy(array).to(device) for array in (self.tokens[padded], positions, visible, distance)
        )
        return BatchLayout(nodes, padded, tokens, position_ids, ancestors, cached_nodes, indices, distances)

    def split_batches(
        self, max_nodes: int, device: torch.device, max_cells: int | None = None
    ) -> Iterator[tuple[int, BatchLayout]]:
        """Passes of about `max_nodes` nodes that need no earlier pass, each with the first node that is new in it.

        With `max_cells`, a pass's leaves times its depth is at most that, unless it has only one leaf.
        """
        step, first_node = -(-len(self) // -(-len(self) // max_nodes)), 0
        while first_node < len(self):
            positions = self.positions[first_node : first_node + step]
            if max_cells:
                leaf_counts = np.cumsum(np.diff(positions, prepend=positions[0]) <= 0)
                fits = leaf_counts * (np.maximum.accumulate(positions) + 1) <= max_cells
                positions = positions[fits | (leaf_counts == 1)]
            ancestors = self.paths[self._first_row[first_node], : positions[0]]
            yield first_node, self.build_layout(np.append(ancestors, first_node + np.arange(len(positions))), device)
            first_node += len(positions)
