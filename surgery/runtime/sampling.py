"""Generate many short texts at once, greedily or by sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from surgery.data.tokenization import Tokens
from surgery.runtime.budget import release_free_memory
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import IncrementalAttention, PrefixCache, TreeAttention
from surgery.runtime.sequences.decoding import CacheDecoder
from surgery.runtime.sequences.prefix_tree import PrefixTree

# Bounds the attention cache: the rows of a batch times the length of its longest text.
BATCH_TOKENS = 12_288
# Without tree attention, every row has its own activations and recurrent states, which may take megabytes.
PADDED_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Sampler:
    """How the next token is chosen. The default is greedy decoding."""

    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0
    logit_bias: Callable[[int], Tensor] | None = None
    """For a prompt's index, what is added to its logits, [vocabulary]."""

    def select_tokens(self, logits: Tensor, prompt_indices: Sequence[int], generator: torch.Generator) -> Tensor:
        if self.logit_bias:
            logits += torch.stack([self.logit_bias(index) for index in prompt_indices])
        if not self.temperature:
            return logits.argmax(-1)
        logits, candidates = logits.topk(min(self.top_k, logits.shape[1])) if self.top_k else (logits, None)
        # Inverting the distribution function needs one random number a text, not one a vocabulary entry.
        cumulative = logits.div_(self.temperature).softmax(-1).cumsum_(-1)
        draws = torch.rand(len(cumulative), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
        columns = torch.searchsorted(cumulative, draws).clamp_(max=logits.shape[1] - 1)
        return (columns if candidates is None else candidates.gather(1, columns))[:, 0]


GREEDY = Sampler()


@torch.no_grad()
def generate_tokens(
    runner: ModelRunner,
    prompts: Sequence[Tokens],
    max_tokens: int,
    is_finished: Callable[[int, Sequence[int]], bool] = lambda index, tokens: False,
    sampler: Sampler = GREEDY,
) -> list[Tokens]:
    """Each prompt's continuation, until `is_finished(prompt index, continuation)`, `max_tokens` or the context end."""
    if not prompts:
        return []
    batch_tokens = runner.budget.limit_cached_tokens(
        BATCH_TOKENS if runner.uses_tree_attention else PADDED_BATCH_TOKENS
    )
    node_count = len(PrefixTree(prompts))
    batch_count = max(
        -(-len(prompts) * (max(map(len, prompts)) + max_tokens) // batch_tokens),
        -(-node_count // runner.budget.limit_pass_tokens(node_count)),
        -(-len(prompts) // runner.budget.limit_pass_tokens(len(prompts), has_logits=True)),
    )
    batches = batched(range(len(prompts)), -(-len(prompts) // batch_count))
    continuations: list[Tokens] = []
    for batch in batches:
        continuations += map(tuple, _generate_batch(runner, prompts, batch, max_tokens, is_finished, sampler).values())
        release_free_memory()
    return continuations


def _generate_batch(
    runner: ModelRunner,
    prompts: Sequence[Tokens],
    indices: Sequence[int],
    max_tokens: int,
    is_finished: Callable[[int, Sequence[int]], bool],
    sampler: Sampler,
) -> dict[int, list[int]]:
    decoder = _create_decoder(runner, [prompts[index] for index in indices], max_tokens)
    generator = torch.Generator().manual_seed((sampler.seed << 24) + indices[0])
    outputs: dict[int, list[int]] = {index: [] for index in indices}
    while True:
        tokens = sampler.select_tokens(decoder.logits, indices, generator)
        active_rows = []
        for row, (index, token) in enumerate(zip(indices, tokens.tolist(), strict=True)):
            outputs[index].append(token)
            limit = min(max_tokens, runner.adapter.context_length - len(prompts[index]))
            if len(outputs[index]) < limit and not is_finished(index, outputs[index]):
                active_rows.append(row)
        if not active_rows:
            return outputs
        indices = [indices[row] for row in active_rows]
        decoder.advance(tokens[active_rows], active_rows)


class _TreeDecoder:
    """Keeps the attention keys and values of a prefix tree, and runs one token of each row against them."""

    def __init__(self, runner: ModelRunner, prompts: Sequence[Tokens], max_tokens: int) -> None:
        self._runner, tree = runner, PrefixTree(prompts)
        cache = PrefixCache(np.arange(len(tree)))
        self.logits = _compute_next_logits(runner, tree, cache)
        self._attention = IncrementalAttention(cache, tree, max_tokens, runner.device)

    def advance(self, tokens: Tensor, rows: Sequence[int]) -> None:
        if len(rows) < len(self.logits):
            self._attention.select_rows(rows)
        forward_pass = ForwardPass(tokens, self._attention.advance(), self._attention)
        self.logits = self._runner.run(forward_pass, torch.arange(len(tokens), device=tokens.device))


class _UncachedDecoder:
    """Runs the whole rows again for each token."""

    def __init__(self, runner: ModelRunner, prompts: Sequence[Tokens]) -> None:
        self._runner, self._rows = runner, prompts
        self.logits = _compute_next_logits(runner, PrefixTree(prompts))

    def advance(self, tokens: Tensor, rows: Sequence[int]) -> None:
        self._rows = [(*self._rows[row], token) for row, token in zip(rows, tokens.tolist(), strict=True)]
        self.logits = _compute_next_logits(self._runner, PrefixTree(self._rows))


def _create_decoder(
    runner: ModelRunner, prompts: Sequence[Tokens], max_tokens: int
) -> _TreeDecoder | CacheDecoder | _UncachedDecoder:
    if runner.uses_tree_attention:
        return _TreeDecoder(runner, prompts, max_tokens)
    if runner.capabilities.has_usable_cache:
        return CacheDecoder(runner.run_with_cache, prompts, runner.device)
    return _UncachedDecoder(runner, prompts)


def _compute_next_logits(runner: ModelRunner, tree: PrefixTree, cache: PrefixCache | None = None) -> Tensor:
    layout = tree.build_layout(np.arange(len(tree)), runner.device)
    last_nodes = tree.paths[np.arange(len(tree.paths)), tree.lengths - 1]
    return runner.run(ForwardPass.from_tree(TreeAttention(layout, write_cache=cache)), layout.get_indices(last_nodes))
