"""One pass over the examples before the edit, which gives the predictions to keep and the keys to tell apart.

A reader for the mean key k̄ of some positions is M⁻¹k̄, where M = λC + Σ weight k kᵀ over all the examples' keys. It is
scaled to aᵀMa = 1, so that a value of a given norm disturbs as much through one reader as through any other, and a
layer in which those positions aren't distinctive gets a small share of the update. Over routed experts M is
block-diagonal, so a reader is zero in the experts that none of its positions is routed to.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledger import track_progress
from surgery.editing.examples.example import NEIGHBOUR_KINDS, Example, Kind
from surgery.editing.key_blocks import (
    accumulate_key_gram,
    accumulate_keys,
    count_grams,
    create_gram,
    get_blocks,
    get_width,
)
from surgery.editing.optimization.descent import REFERENCE_TOKENS, Reference
from surgery.runtime.budget import release_free_memory
from surgery.runtime.experts import Keys
from surgery.runtime.numerics.kernels import apply_linear
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import BatchLayout, Nodes, PrefixTree

# λ, relative to the width, which is the mean squared length of a whitened key.
RIDGE = 0.3
# The weights of keys that no reader should respond to: those that resemble a reader's own, and all others.
CONFUSABLE_WEIGHT, OTHER_WEIGHT = 0.5, 0.1
REQUIRED_WEIGHT = 3.0
# The mean of a reader's keys changes little after this many examples of a kind.
MAX_LABELLED_EXAMPLES = 8
BATCH_NODES = 1024


class ReaderKind(Enum):
    SUBJECT = auto()  # the subject's last token, wherever it stands
    ANSWER = auto()  # the position that predicts the target's first token
    CONTINUATION = auto()  # one later token of the answer


_ReaderKey = tuple[ReaderKind, int, Hashable]


class Measurement(NamedTuple):
    references: dict[Example, Reference]
    readers: dict[int, Tensor]
    """By layer, [width, readers]."""
    reader_kinds: list[ReaderKind]


@torch.no_grad()
def measure_examples(runner: ModelRunner, examples: Sequence[Example], whiteners: Mapping[int, Tensor]) -> Measurement:
    """The references of the examples that have no labels, and readers in the layers that `whiteners` has."""
    examples = list(_select_examples(examples))
    tree, device = PrefixTree([example.inputs for example in examples]), runner.device
    kinds, readers, own_nodes, own_weights = _list_own_keys(examples, tree)
    weights = _weigh_other_keys(examples, tree)
    weights[own_nodes] = 0
    np.add.at(weights, own_nodes, own_weights)

    unlabelled = [index for index, example in enumerate(examples) if not example.labels]
    counts = [examples[index].output_count for index in unlabelled]
    output_nodes = tree.get_nodes(np.array(unlabelled, np.int64), tree.lengths[unlabelled] - np.array(counts, np.int64))
    top_count = min(REFERENCE_TOKENS, runner.adapter.config.vocab_size)
    probabilities = torch.zeros(len(output_nodes), top_count, device=device)
    tokens = torch.zeros_like(probabilities, dtype=torch.int64)
    # Each pass serves as many layers as memory allows, and the first also gives the references.
    layer_groups = list(batched(whiteners, count_grams(runner, whiteners))) or [()]
    grams: dict[int, Tensor] = {}
    means: dict[int, Tensor] = {}
    solutions: dict[int, Tensor] = {}

    def measure_batch(first: int, layout: BatchLayout, layers: Sequence[int], has_references: bool) -> None:
        nodes = np.arange(first, layout.nodes[-1] + 1)
        nodes = nodes[weights[nodes] > 0]
        is_own, is_output = ((array >= first) & (array <= layout.nodes[-1]) for array in (own_nodes, output_nodes))
        indices, own_indices = layout.get_indices(nodes), layout.get_indices(own_nodes[is_own])
        scales, shares, owners = (
            torch.from_numpy(array).to(device)
            for array in (weights[nodes] ** 0.5, own_weights[is_own], readers[is_own])
        )

        def accumulate(layer: int, keys: Keys, values: Tensor) -> Tensor:
            if layer in layers:
                if layer not in grams:
                    grams[layer] = create_gram(keys)
                    means[layer] = torch.zeros(len(kinds), get_width(grams[layer]), device=device)
                accumulate_key_gram(grams[layer], keys[indices], scales)
                accumulate_keys(means[layer], owners, keys[own_indices], shares)
            return values

        stop = None if has_references else max(layers)
        forward_pass = ForwardPass.from_tree(TreeAttention(layout), ffn_hook=accumulate, stop=stop)
        logits = runner.run(forward_pass, layout.get_indices(output_nodes[is_output]))
        if has_references:
            rows = torch.from_numpy(np.flatnonzero(is_output)).to(device)
            probabilities[rows], tokens[rows] = torch.softmax(logits, -1, out=logits).topk(top_count)

    with track_progress("Measuring examples", len(tree) * len(layer_groups)) as advance:
        for index, layers in enumerate(layer_groups):
            for first, layout in runner.split_batches(tree, BATCH_NODES, has_logits=index == 0):
                measure_batch(first, layout, layers, has_references=index == 0)
                advance(int(layout.nodes[-1]) + 1 - first)
            release_free_memory()
            solutions |= {
                layer: _solve_readers(grams.pop(layer), means.pop(layer), whiteners[layer]) for layer in layers
            }
    release_free_memory()

    references = map(Reference, probabilities.split(counts), tokens.split(counts))
    return Measurement(
        dict(zip((examples[index] for index in unlabelled), references, strict=True)),
        solutions,
        kinds,
    )


def _select_examples(examples: Sequence[Example]) -> Iterator[Example]:
    counts: Counter[tuple[int, Kind]] = Counter()
    for example in examples:
        counts[example.fact_index, example.kind] += 1
        is_needed = not example.labels or example.kind in (Kind.REQUIRED, Kind.PRESERVED)
        if is_needed or counts[example.fact_index, example.kind] <= MAX_LABELLED_EXAMPLES:
            yield example


def _list_own_keys(
    examples: Sequence[Example], tree: PrefixTree
) -> tuple[list[ReaderKind], Nodes, Nodes, NDArray[np.float32]]:
    """Each reader's kind, and for each key that belongs to one: the reader, the node, and its share of the mean."""
    members: dict[_ReaderKey, list[tuple[int, float]]] = defaultdict(list)
    for path, example in zip(tree.paths.tolist(), examples, strict=True):
        if example.kind in (Kind.PRESERVED, *NEIGHBOUR_KINDS, Kind.RELATED_SLOT):
            continue
        weight = REQUIRED_WEIGHT if example.kind is Kind.REQUIRED else 1.0 if example.labels else 0.5
        for position in example.subject_positions:
            members[ReaderKind.SUBJECT, example.fact_index, None].append((path[position], weight))
        start = len(example.inputs) - example.output_count + example.lead_in_length
        for position in range(start, len(example.inputs)) if example.labels else ():
            if position == start and example.kind is Kind.ASSOCIATION:
                continue
            if position == start:
                # A reply's lead-in and a plain prompt end differently, so each has its own reader.
                key: _ReaderKey = ReaderKind.ANSWER, example.fact_index, example.is_chat
            else:
                key = ReaderKind.CONTINUATION, example.fact_index, example.inputs[position]
            members[key].append((path[position], weight))
    rows = [
        (reader, node, weight / sum(other for _, other in group))
        for reader, group in enumerate(members.values())
        for node, weight in group
    ]
    readers, nodes, shares = zip(*rows, strict=True)
    return [kind for kind, _, _ in members], np.array(readers), np.array(nodes), np.array(shares, np.float32)


def _weigh_other_keys(examples: Sequence[Example], tree: PrefixTree) -> NDArray[np.float32]:
    weights = np.zeros(len(tree), np.float32)
    confusable: list[int] = []
    for path, example in zip(tree.paths.tolist(), examples, strict=True):
        if example.kind is Kind.PRESERVED or not example.labels:
            weights[path[1 : len(example.inputs)]] = OTHER_WEIGHT
        if example.kind in (Kind.PRESERVED, *NEIGHBOUR_KINDS):
            confusable += [path[position] for position in example.subject_positions]
        if example.kind in (Kind.RELATED_SLOT, Kind.SWAPPED_SLOT, Kind.NEIGHBOUR_SLOT):
            confusable.append(path[len(example.inputs) - 1])
        if example.kind is Kind.PRESERVED:
            confusable += path[
                len(example.inputs) - example.output_count + example.lead_in_length : len(example.inputs)
            ]
    weights[confusable] = CONFUSABLE_WEIGHT
    return weights


def _solve_readers(lower_grams: Tensor, means: Tensor, whiteners: Tensor) -> Tensor:
    whiteners = get_blocks(whiteners)
    blocks, squares = [], torch.zeros(len(means), device=means.device)
    for gram, mean, whitener in zip(get_blocks(lower_grams), means.T.chunk(len(whiteners)), whiteners, strict=True):
        if not mean.any():
            blocks.append(mean)
            continue
        gram = gram.tril_().add_(gram.tril(-1).T)
        half_whitened, system = apply_linear(whitener, gram), gram  # It takes the Gram matrix's memory.
        for start in range(0, len(system), BATCH_NODES):
            system[start : start + BATCH_NODES] = apply_linear(half_whitened[start : start + BATCH_NODES], whitener)
        del half_whitened
        system.diagonal().add_(RIDGE * get_width(whiteners))
        # Only non-finite keys make this fail, and an update that isn't finite is refused.
        factor = torch.linalg.cholesky_ex(system)[0]
        whitened = torch.linalg.solve_triangular(factor, whitener @ mean, upper=False)
        squares += whitened.square().sum(0)
        blocks.append(whitener.T @ torch.linalg.solve_triangular(factor.T, whitened, upper=True))
    return torch.cat(blocks).div_(squares.sqrt().clamp(min=1e-12))
