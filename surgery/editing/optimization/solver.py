"""From values to low-rank updates, one layer at a time from the lowest.

Each group of keys gets a reader a, with a·k near 1 on those keys and near 0 on every other key:

    minimise  λ aᵀCa + Σ weight (a·k - expected)²

The update is Σ value aᵀ. For one key and no others, scaled to a·k = 1, that is ROME's closed form.
Routed experts are solved one by one. The scaling and the correction on pinned keys then apply to their sum.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ledger import track_progress
from surgery.editing.examples.subject_rows import KeySpan
from surgery.editing.key_blocks import accumulate_keys, get_blocks, get_width, multiply_blocks
from surgery.editing.optimization.factors import Factors
from surgery.runtime.budget import release_free_memory
from surgery.runtime.experts import Keys, iter_key_blocks
from surgery.runtime.numerics.kernels import accumulate_gram, apply_linear
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree


class SolverConfig(NamedTuple):
    """How a solve weighs reference text against the facts."""

    # λ, relative to the width, which is the mean squared length of a whitened key.
    ridge: float
    # A reader that gives less than this on its own keys responds to common ones, and isn't scaled up any further.
    min_activation: float


MEMIT_CONFIG = SolverConfig(0.3, 0.5)
ROME_CONFIG = SolverConfig(0.5, 0.01)
# The weight of a pinned key. It is finite, so that two facts with nearly one key don't make the update huge.
PIN_WEIGHT = 20.0


class RidgeSolver:
    """Solves (λI + XᵀX) a = b for rows X that arrive in batches, in whichever of the two spaces is smaller."""

    def __init__(self, width: int, ridge: float) -> None:
        self._width, self._ridge = width, ridge
        self._rows: list[Tensor] = []
        self._gram: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self._rows.append(rows)
        if self._gram is not None or sum(map(len, self._rows)) > 0.7 * self._width:
            self._gram = rows.new_zeros(self._width, self._width) if self._gram is None else self._gram
            while self._rows:
                accumulate_gram(self._gram, self._rows.pop().T.contiguous())

    def solve(self, expected: Tensor) -> Tensor:
        """One solution for each row of `expected`."""
        if self._gram is not None:
            return _solve_cholesky(self._gram, self._ridge, expected)
        rows = torch.cat(self._rows)
        duals = _solve_cholesky(apply_linear(rows, rows), self._ridge, apply_linear(expected, rows))
        return (expected - apply_linear(duals.contiguous(), rows.T)) / self._ridge


@torch.no_grad()
def solve_update(
    runner: ModelRunner,
    values: Tensor,
    keys: Sequence[Sequence[KeySpan]],
    negative_keys: Sequence[KeySpan],
    whiteners: Mapping[int, Tensor],
    config: SolverConfig,
    mean_key: bool,
    earlier_updates: Mapping[int, Tensor],
) -> dict[int, Factors]:
    """Updates that add `values` [layers, groups, hidden] at each group of `keys`, and nothing at `negative_keys`.

    With `mean_key` a group's keys are averaged into one constraint, as in ROME. What a layer's `earlier_updates`
    give at a group's keys is taken off its value, so that all the updates together add the value.
    """
    owned = [(owner, key) for owner, group in enumerate(keys) for key in group] + [(-1, key) for key in negative_keys]
    tree = PrefixTree([key.tokens for _, key in owned])
    counts = [len(key.tokens) - key.start for _, key in owned]
    nodes = tree.get_nodes(np.arange(len(owned)), np.array([key.start for _, key in owned]))
    columns = [owner for owner, _ in owned], [key.weight for _, key in owned], [key.pinned for _, key in owned]
    owners, weights, pinned = (np.repeat(items, counts) for items in columns)
    # A subject's key can't be asked to stay as it is too, for instance as a token of a control.
    usable = (owners >= 0) | ~np.isin(nodes, nodes[owners >= 0])
    nodes, owners, weights, pinned = (array[usable] for array in (nodes, owners, weights, pinned))
    if mean_key:
        pinned &= owners < 0
    totals = torch.from_numpy(np.bincount(owners[owners >= 0], weights[owners >= 0])).float().to(runner.device)[:, None]

    batches = list(runner.split_batches(tree, 2048))
    starts: list[tuple[int, Tensor] | None] = [None] * len(batches)
    updates: dict[int, Factors] = {}
    with track_progress("Solving", len(whiteners) * len(batches)) as advance:
        for layer, layer_values in zip(whiteners, values, strict=True):
            whitener = whiteners[layer]
            blocks, width = get_blocks(whitener), get_width(whitener)
            systems = [RidgeSolver(len(block), config.ridge * width) for block in blocks]
            key_sums = whitener.new_zeros(len(keys), width)
            pinned_batches, pin_owners = [], []
            for index, (first, layout) in enumerate(batches):
                forward_pass = ForwardPass.from_tree(TreeAttention(layout), start=starts[index])
                in_batch = (nodes >= first) & (nodes <= layout.nodes[-1])
                raw_keys = _compute_keys(runner, forward_pass, layer, updates)[layout.get_indices(nodes[in_batch])]
                starts[index] = layer, forward_pass.layer_inputs[layer]
                owner, weight, pin = (
                    torch.from_numpy(array[in_batch]).to(runner.device) for array in (owners, weights, pinned)
                )
                weight, own, pin_rows = weight.float(), owner >= 0, pin.cumsum(0) - 1
                accumulate_keys(key_sums, owner[own], raw_keys[own], weight[own])
                pinned_blocks = whitener.new_zeros(int(pin.sum()), *blocks.shape[:2])
                for block, rows, part in iter_key_blocks(raw_keys.float()):
                    whitened = apply_linear(part, blocks[block])
                    pinned_blocks[pin_rows[rows][pin[rows]], block] = whitened[pin[rows]]
                    whitened *= weight[rows, None].sqrt()
                    systems[block].add(whitened[~own[rows]] if mean_key else whitened)
                pinned_batches.append(pinned_blocks.flatten(1))
                pin_owners.append(owner[pin])
                advance(1)
            sums, pinned_keys = multiply_blocks(key_sums, whitener), torch.cat(pinned_batches)
            readers, duals = _solve_blocks(systems, sums, pinned_keys, totals if mean_key else None)
            readers /= (readers * sums / totals).sum(1, keepdim=True).clamp(min=config.min_activation)
            readers = _enforce_pinned_keys(readers, pinned_keys, torch.cat(pin_owners), duals)
            existing_values = apply_linear(key_sums / totals, earlier_updates[layer]) if layer in earlier_updates else 0
            updates[layer] = Factors((layer_values - existing_values).T, multiply_blocks(readers, whitener.mT).T)
            del whitener, blocks, systems  # Before the next layer's are loaded.
    release_free_memory()
    return updates


def _solve_blocks(
    systems: Sequence[RidgeSolver], sums: Tensor, pinned_keys: Tensor, mean_key_totals: Tensor | None
) -> Sequence[Tensor]:
    """The solutions for `sums` and for `pinned_keys`. They are zero in an expert that has no part of `sums`."""
    solutions = []
    for system, expected in zip(systems, torch.cat([sums, pinned_keys]).chunk(len(systems), 1), strict=True):
        if not (block_sums := expected[: len(sums)]).any():
            solutions.append(torch.zeros_like(expected))
            continue
        if mean_key_totals is not None:
            system.add(block_sums / mean_key_totals.sqrt())
        solutions.append(system.solve(expected.contiguous()))
    parts: Sequence[Tensor] = torch.hstack(solutions).split([len(sums), len(pinned_keys)])
    return parts


def _enforce_pinned_keys(readers: Tensor, keys: Tensor, owners: Tensor, duals: Tensor) -> Tensor:
    """The cheapest correction that makes each reader give 1 on its own pinned keys and 0 on the others.

    `duals` are the ridge system's solutions for those keys.
    """
    if not len(keys):
        return readers
    expected = (owners[None] == torch.arange(len(readers), device=owners.device)[:, None]).float()
    errors = expected - apply_linear(readers.contiguous(), keys)
    return readers + _solve_cholesky(apply_linear(keys, duals.contiguous()), 1 / PIN_WEIGHT, errors) @ duals


def _solve_cholesky(gram: Tensor, ridge: float, expected: Tensor) -> Tensor:
    gram.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(gram)
    # Only non-finite keys can cause that, and an update that isn't finite is refused.
    return expected * torch.nan if failed else torch.cholesky_solve(expected.T, factor).T


def _compute_keys(runner: ModelRunner, forward_pass: ForwardPass, layer: int, updates: Mapping[int, Factors]) -> Keys:
    """A layer's keys once the layers below it are updated."""
    captured = []

    def ffn_hook(index: int, keys: Keys, output: Tensor) -> Tensor:
        if index == layer:
            captured.append(keys)
        if index not in updates:
            return output
        values, readers = updates[index]
        responses = apply_linear(keys.float(), readers.T) if isinstance(keys, Tensor) else keys.float() @ readers
        return output + apply_linear(responses, values)

    forward_pass.ffn_hook, forward_pass.stop, forward_pass.capture_layers = ffn_hook, layer, (layer,)
    runner.run(forward_pass)
    return captured[0]
