"""The value search: what to add to the down-projections' outputs at a subject's last token.

A value affects only the tokens from that one on, in the lowest edited layer and above. The rest is computed once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ledger import track_progress
from surgery.editing.examples.subject_rows import Role, Row, SubjectExamples
from surgery.editing.optimization.optimizer import MARGIN, BoundedAdam, get_learning_rate
from surgery.runtime import threads
from surgery.runtime.budget import release_free_memory
from surgery.runtime.numerics.kernels import FrozenLinear
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import PrefixCache, TreeAttention
from surgery.runtime.sequences.prefix_tree import Nodes, PrefixTree

# The loss, by the role of a row. A shallow model needs a larger weight to reach paraphrases: the two weights
# were fitted on GPT-2 and SmolLM2-135M, which have these depths.
ASSOCIATION_WEIGHTS, DEPTHS = (1.64, 1.25), (12, 30)
SUPPRESSION_WEIGHT, DIVERGENCE_WEIGHT = 1.25, 0.35
# A row's weight decays at this rate with the nats that the target trails by: effort goes where the answer could change.
ASSOCIATION_FOCUS, SUPPRESSION_FOCUS = 0.13, 0.65

# High layers disturb other text more, so the values' scale decays at this rate from the middle layer.
DEPTH_DECAY = 0.3
EXTRA_STEPS, EXTRA_RATE, EXTRA_GROWTH = 24, 0.14, 1.04

# Larger batches are no faster on a CPU, and their activations would have to be computed twice.
BATCH_ROWS, BATCH_NODES = {"cpu": 48, "cuda": 192}, 512
# The steps score only the tokens that are likely after a subject, and those that rise along with a target.
LIKELY_TOKENS, SIMILAR_TOKENS = 3072, 64

RowsByOwner = Mapping[int, Sequence[Row]]


def get_association_weight(depth: int) -> float:
    return float(np.interp(depth, DEPTHS, ASSOCIATION_WEIGHTS))


class Objective:
    """The loss of some subjects' rows, as a function of their values."""

    @torch.no_grad()
    def __init__(self, runner: ModelRunner, subjects: Sequence[SubjectExamples], layers: Sequence[int]) -> None:
        self.runner, self.layers, self._association_weight = (
            runner,
            tuple(layers),
            get_association_weight(len(runner.adapter.layers)),
        )
        owned = [(owner, row) for owner, examples in enumerate(subjects) for row in examples.list_rows()]
        self._index = {pair: index for index, pair in enumerate(owned)}
        self._rows = [row for _, row in owned]
        self._owners = np.array([owner for owner, _ in owned])
        self._positions = np.array([row.position for row in self._rows])
        self._ends = np.array([len(row.question.prompt) - 1 for row in self._rows])
        self._tree = tree = PrefixTree(
            [row.question.input_tokens for row in self._rows], [(row.position, owner) for owner, row in owned]
        )

        all_indices = np.arange(len(tree))
        self._prefixes = PrefixCache(np.setdiff1d(all_indices, tree.get_nodes(np.arange(len(owned)), self._positions)))
        question_rows = np.array([i for i, row in enumerate(self._rows) if row.role is Role.QUESTION], dtype=np.int64)
        self._reference_row = np.zeros(len(owned), dtype=np.int64)
        self._reference_row[question_rows] = np.arange(len(question_rows))
        # Above the lowest edited layer, only the prefixes and the rows whose first answers must be kept need a pass.
        self._hidden = _compute_layer_inputs(runner, tree, layers[0])
        layout = tree.build_layout(np.union1d(self._prefixes.nodes, tree.get_nodes(question_rows)), runner.device)
        forward_pass = ForwardPass.from_tree(
            TreeAttention(layout, write_cache=self._prefixes), start=self._get_start(layout.padded)
        )
        probabilities = runner.run(
            forward_pass, layout.get_indices(tree.paths[question_rows, self._ends[question_rows]])
        )
        torch.softmax(probabilities, -1, out=probabilities)
        self._vocabulary = self._select_vocabulary(probabilities)
        self._head = runner.restrict_head(self._vocabulary) if len(self._vocabulary) < probabilities.shape[1] else None
        self._reference = probabilities[:, self._vocabulary]
        self._reference /= self._reference.sum(1, keepdim=True).clamp(min=1e-30)

    def _select_vocabulary(self, probabilities: Tensor) -> Tensor:
        """The tokens that could come first, ascending, given the `probabilities` before the edit."""
        all_indices = torch.arange(probabilities.shape[1], device=probabilities.device)
        if not len(probabilities) or len(all_indices) <= LIKELY_TOKENS:
            return all_indices
        answers = torch.tensor(
            list({t for row in self._rows for t in row.question.answer}), device=probabilities.device
        )
        input_tokens = torch.from_numpy(self._tree.tokens).to(probabilities.device)
        likely_tokens = probabilities.sum(0).topk(LIKELY_TOKENS).indices
        vocabulary: Tensor = torch.cat(
            [likely_tokens, input_tokens, answers, self.runner.find_similar_tokens(answers, SIMILAR_TOKENS).flatten()]
        ).unique()
        return vocabulary

    def __call__(self, values: Tensor, step_rows: RowsByOwner, full_vocabulary: bool = False) -> tuple[Tensor, Tensor]:
        """The loss of each subject's `step_rows`, given `values` [layers, subjects, hidden].

        Also returns, for each subject, the least margin of an expected token over the others in its ANSWER rows.
        With `full_vocabulary`, the others are the whole vocabulary, and no QUESTION row can be drawn.
        """
        row_indices = np.array([self._index[owner, row] for owner, batch in step_rows.items() for row in batch])
        rows = [self._rows[index] for index in row_indices]
        logits = self._compute_logits(values, row_indices, None if full_vocabulary else self._head)

        def repeat_per_token(items: object) -> Tensor:
            return torch.from_numpy(np.repeat(np.array(items), [len(r.question.answer) for r in rows])).to(
                logits.device
            )

        roles = repeat_per_token([row.role for row in rows])
        expected = torch.tensor([token for row in rows for token in row.question.answer], device=logits.device)
        columns = (expected if full_vocabulary else torch.searchsorted(self._vocabulary, expected))[:, None]
        expected_logits, other_logits = logits.gather(1, columns)[:, 0], logits.scatter(1, columns, -torch.inf)
        odds, margins = expected_logits - other_logits.logsumexp(-1), (expected_logits - other_logits.amax(-1)).detach()
        association_weights = self._association_weight * torch.exp(ASSOCIATION_FOCUS * margins.clamp(max=0))
        suppression_weights = SUPPRESSION_WEIGHT * torch.exp(SUPPRESSION_FOCUS * margins.clamp(max=0))
        odds_loss = odds * torch.where(roles == Role.ASSOCIATION, -association_weights, suppression_weights)
        loss = torch.where(roles == Role.ANSWER, softplus(-odds), odds_loss).sum()
        if not full_vocabulary:
            is_question = roles == Role.QUESTION
            reference = self._reference[repeat_per_token(self._reference_row[row_indices])[is_question]]
            loss = loss - DIVERGENCE_WEIGHT * (reference * logits[is_question].log_softmax(-1)).sum()

        min_margins = torch.full((values.shape[1],), torch.inf, device=logits.device)
        margins = margins.where(roles == Role.ANSWER, torch.inf)
        return loss, min_margins.scatter_reduce(0, repeat_per_token(self._owners[row_indices]), margins, "amin")

    def _compute_logits(self, values: Tensor, row_indices: Nodes, head: FrozenLinear | None) -> Tensor:
        tree, device = self._tree, self.runner.device
        layout = tree.build_layout(np.unique(tree.get_nodes(row_indices, self._positions[row_indices])), device)
        subject_nodes, first = np.unique(tree.paths[row_indices, self._positions[row_indices]], return_index=True)
        owners, subject_indices = (
            torch.from_numpy(self._owners[row_indices][first]).to(device),
            layout.get_indices(subject_nodes),
        )
        values_by_layer = dict(zip(self.layers, values.index_select(1, owners), strict=True))

        def inject(layer: int, _keys: object, output: Tensor) -> Tensor:
            return (
                output.index_add(0, subject_indices, values_by_layer[layer].to(output.dtype))
                if layer in values_by_layer
                else output
            )

        attention = TreeAttention(layout, read_cache=self._prefixes)
        forward_pass = ForwardPass.from_tree(
            attention, start=self._get_start(layout.padded), ffn_hook=inject, head=head
        )
        return self.runner.run(forward_pass, layout.get_indices(tree.get_nodes(row_indices, self._ends[row_indices])))

    def _get_start(self, nodes: Nodes) -> tuple[int, Tensor]:
        return self.layers[0], self._hidden[torch.from_numpy(nodes).to(self.runner.device)]


def _compute_layer_inputs(runner: ModelRunner, tree: PrefixTree, layer: int) -> Tensor:
    """Each node's input to a layer, [nodes, hidden]."""
    parts = []
    for first, layout in runner.split_batches(tree, BATCH_NODES):
        forward_pass = ForwardPass.from_tree(TreeAttention(layout), capture_layers=(layer,), stop=layer)
        runner.run(forward_pass)
        parts.append(forward_pass.layer_inputs[layer][np.searchsorted(layout.nodes, first) : len(layout.nodes)])
    return torch.cat(parts)


def search_values(
    runner: ModelRunner, subjects: Sequence[SubjectExamples], transforms: Mapping[int, Tensor], radius: float
) -> Tensor:
    """Values [layers, subjects, hidden], each of whitened norm about `radius`. `transforms` whiten each layer's."""
    depths = np.linspace(-1, 1, len(transforms)) if len(transforms) > 1 else [0]
    stacked = torch.stack(
        [matrix * math.exp(-DEPTH_DECAY * depth) for matrix, depth in zip(transforms.values(), depths, strict=True)]
    )
    step_count = len(subjects[0].step_rows)
    all_values = stacked.new_zeros(len(transforms), len(subjects), stacked.shape[-1])

    @torch.enable_grad()
    def optimize_batch(indices: slice) -> Iterator[object]:
        batch = subjects[indices]
        radii = torch.tensor([radius * examples.radius_scale for examples in batch], device=runner.device)
        objective, optimizer = Objective(runner, batch, list(transforms)), BoundedAdam(stacked, radii)
        for step in range(step_count):
            values = optimizer.values.requires_grad_()
            loss, _ = objective(values, dict(enumerate(examples.step_rows[step] for examples in batch)))
            optimizer.step(torch.autograd.grad(loss, values)[0], get_learning_rate(step, step_count))
            yield advance(len(batch))
        # The facts that don't hold yet go on, with their own prompts and a growing radius.
        pending = list(range(len(batch)))
        for _ in range(EXTRA_STEPS):
            values = optimizer.values.requires_grad_()
            loss, margins = objective(values, {owner: batch[owner].required for owner in pending}, full_vocabulary=True)
            is_pending = margins < MARGIN
            if not (pending := is_pending.nonzero()[:, 0].tolist()):
                break
            optimizer.radii[0, is_pending] *= EXTRA_GROWTH
            optimizer.step(torch.autograd.grad(loss, values)[0], EXTRA_RATE * is_pending[None, :, None])
            yield None
        all_values[:, indices] = optimizer.values

    batch_rows = BATCH_ROWS.get(runner.device.type, BATCH_ROWS["cpu"])
    with track_progress("Searching for values", step_count * len(subjects)) as advance:
        threads.run_in_threads(optimize_batch, _split_batches(subjects, batch_rows), runner.device)
    release_free_memory()
    return all_values


def _split_batches(subjects: Sequence[SubjectExamples], batch_rows: int) -> list[slice]:
    """Runs of subjects of about equal work, as many as keeps every thread busy to the end."""
    rows = np.cumsum(
        [sum(1 + len(row.question.input_tokens) // 64 for row in examples.step_rows[-1]) for examples in subjects]
    )
    count = (
        threads.MAX_WORKERS * -(-rows[-1] // (threads.MAX_WORKERS * batch_rows))
        if rows[-1] > batch_rows * 3 // 4
        else 1
    )
    ends = np.unique(np.searchsorted(rows, rows[-1] * np.arange(1, count + 1) / count) + 1)
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
