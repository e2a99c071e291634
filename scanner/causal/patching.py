"""The passes of a causal trace: one clean, some corrupted, and a branch of each for every restored state.

Restoring a state at one token and layer can only affect later tokens in higher layers, so a branch computes only
those and reuses everything else from its corrupted run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surgery.toolkit import (
    Attention,
    BatchLayout,
    ForwardPass,
    ModelRunner,
    Nodes,
    PrefixCache,
    PrefixTree,
    TreeAttention,
)

_BATCH_TOKENS = 2048

# (layer, outputs [nodes, ...]) -> the outputs to use instead
OutputHook = Callable[[int, Tensor], Tensor]


class PatchingRunner:
    """`noise` [samples, subject tokens, hidden] is added to the embeddings from position `subject_start`."""

    def __init__(
        self,
        runner: ModelRunner,
        site: str,
        prompt: Sequence[int],
        answer: Sequence[int],
        subject_start: int,
        noise: Tensor,
    ):
        self._runner, self._site, self._sample_count = runner, site, len(noise)
        self._subject_start, self._prompt_length = subject_start, len(prompt)
        self._layer_count = len(runner.adapter.layers)
        self._tokens = torch.tensor([*prompt, *answer[:-1]], device=runner.device)
        self._answer = torch.tensor(answer, device=runner.device)

        # The tree holds run ids instead of tokens: a row branches from its parent where its ids first differ.
        def fork_row(parent: list[int], position: int, run_id: int) -> list[int]:
            return parent[:position] + [run_id] * (len(parent) - position)

        clean = [0] * len(self._tokens)
        corrupted = [fork_row(clean, subject_start, 1 + sample) for sample in range(self._sample_count)]
        positions = range(subject_start, len(prompt))
        branches = [fork_row(row, position, -row[-1]) for position in positions for row in corrupted]
        self._tree = PrefixTree([clean, *corrupted, *branches])

        rows = np.arange(1 + self._sample_count)
        self._base_layout = self._tree.build_layout(np.unique(self._tree.get_nodes(rows)), runner.device)
        self._prefix_cache = PrefixCache(self._base_layout.nodes)
        self._site_outputs: dict[int, Tensor] = {}
        embedding_pass = self._create_pass(TreeAttention(self._base_layout), capture_layers=(0,), stop=0)
        runner.run(embedding_pass)
        hidden = embedding_pass.layer_inputs[0].clone()
        subject_nodes = self._tree.paths[rows[1:], subject_start : subject_start + noise.shape[1]]
        hidden[self._base_layout.get_indices(subject_nodes)] += noise

        forward_pass = self._create_pass(
            TreeAttention(self._base_layout, write_cache=self._prefix_cache),
            self._site_outputs.setdefault,
            start=(0, hidden),
            capture_layers=tuple(range(self._layer_count)),
        )
        self._answer_probabilities = self._score_answer(forward_pass, self._base_layout, rows)  # [row, answer token]
        self._layer_inputs = forward_pass.layer_inputs
        self.clean = float(self._answer_probabilities[0].prod())
        self.corrupted = float(self._answer_probabilities[1:].prod(-1).mean())

    @staticmethod
    def supports(runner: ModelRunner, site: str) -> bool:
        """Whether a pass of `runner` can start at any layer, and has a hook on the whole output of `site`."""
        layers = runner.adapter.layers
        has_hook = {
            "residual": True,
            "ffn": not any(layer.ffn and layer.experts for layer in layers),
            "attention": runner.uses_tree_attention,
        }
        return runner.can_skip_layers and has_hook[site]

    def restore_layers(self, layers: range) -> Tensor:
        """[prompt tokens]: the answer's mean probability when the site's output in `layers` is the clean one."""
        result = torch.full((self._prompt_length,), self.corrupted)
        start = layers[0] + (self._site == "residual")
        if start == self._layer_count:
            # Nothing attends to the last layer's output, so it affects only the next token.
            result[-1] = (self._answer_probabilities[0, 0] * self._answer_probabilities[1:, 1:].prod(-1)).mean().cpu()
            return result
        batch_size = max(1, _BATCH_TOKENS // (self._sample_count * (len(self._tokens) - self._subject_start)))
        for position in range(self._subject_start, self._prompt_length, batch_size):
            positions = np.arange(position, min(position + batch_size, self._prompt_length))
            restored = self._run_branches(positions, start, layers).view(-1, self._sample_count).mean(-1)
            result[position : position + len(positions)] = restored.cpu()
        return result

    def _run_branches(self, positions: Nodes, start: int, layers: range) -> Tensor:
        tree, base_layout = self._tree, self._base_layout
        fork_positions = np.repeat(positions, self._sample_count)
        sample_indices = np.tile(np.arange(self._sample_count), len(positions))
        rows = 1 + (1 + fork_positions - self._subject_start) * self._sample_count + sample_indices
        nodes = tree.get_nodes(rows, fork_positions)
        layout = tree.build_layout(np.sort(nodes), self._runner.device)
        targets = layout.get_indices(tree.paths[rows, fork_positions])
        sources = base_layout.get_indices(tree.paths[0, fork_positions])

        inputs = self._layer_inputs[start]
        hidden = inputs.new_zeros(len(layout.tokens), inputs.shape[1])
        corrupted_nodes = tree.get_nodes(1 + sample_indices, fork_positions)
        hidden[layout.get_indices(nodes)] = inputs[base_layout.get_indices(corrupted_nodes)]
        if self._site == "residual":
            hidden[targets] = inputs[sources]

        def restore_outputs(layer: int, outputs: Tensor) -> Tensor:
            return outputs.index_put((targets,), self._site_outputs[layer][sources]) if layer in layers else outputs

        forward_pass = self._create_pass(
            TreeAttention(layout, read_cache=self._prefix_cache), restore_outputs, start=(start, hidden)
        )
        return self._score_answer(forward_pass, layout, rows).prod(-1)

    def _create_pass(
        self, tree_attention: TreeAttention, hook: OutputHook | None = None, **options: Any
    ) -> ForwardPass:
        attention: Attention = tree_attention
        if hook and self._site == "ffn":
            options["ffn_hook"] = lambda layer, keys, values: hook(layer, values)
        if hook and self._site == "attention":

            def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, extras: Mapping[str, Any]) -> Tensor:
                return hook(layer, tree_attention(layer, query, key, value, extras))

        positions = tree_attention.layout.positions
        return ForwardPass(self._tokens[positions], positions, attention, **options)

    def _score_answer(self, forward_pass: ForwardPass, layout: BatchLayout, rows: Nodes) -> Tensor:
        """The probability of each answer token [rows, answer tokens]."""
        logit_indices = layout.get_indices(self._tree.paths[rows, self._prompt_length - 1 :])
        probabilities = self._runner.run(forward_pass, logit_indices.flatten()).softmax(-1)
        return probabilities.gather(1, self._answer.repeat(len(rows))[:, None]).view(logit_indices.shape)
