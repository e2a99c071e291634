"""What a model predicts after many token rows, in batches of bounded size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surgery.data.tokenization import Question, Tokens
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree

# Nodes in one pass: enough for full-speed products, few enough that their logits fit in memory.
BATCH_TOKENS = 1024


class AnswerScore(NamedTuple):
    is_greedy: bool  # greedy decoding gives exactly the expected answer
    log_probability: float  # of the expected answer, per token
    first_token: int  # the most likely first token


@torch.no_grad()
def compute_logits(
    runner: ModelRunner, rows: Sequence[Tokens], starts: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (indices, logits [indices, vocabulary]), where indices count the rows' positions from their `starts`."""
    if not rows:
        return
    tree = PrefixTree(rows)
    requested_nodes = tree.get_nodes(np.arange(len(rows)), np.array(starts))
    for first, layout in runner.split_batches(tree, BATCH_TOKENS, has_logits=2 * len(requested_nodes) > len(tree)):
        indices = np.flatnonzero((requested_nodes >= first) & (requested_nodes <= layout.nodes[-1]))
        logits = runner.run(ForwardPass.from_tree(TreeAttention(layout)), layout.get_indices(requested_nodes[indices]))
        yield torch.from_numpy(indices).to(runner.device), logits


def score_answers(runner: ModelRunner, questions: Sequence[Question]) -> list[AnswerScore]:
    """Greedy decoding gives an answer exactly when each of its tokens is the likeliest after the ones before it."""
    expected = torch.tensor([token for question in questions for token in question.answer], device=runner.device)
    predicted, scores = torch.empty_like(expected), torch.empty(len(expected), device=runner.device)
    for indices, logits in compute_logits(
        runner, [q.input_tokens for q in questions], [len(q.prompt) - 1 for q in questions]
    ):
        scores[indices] = logits.gather(1, expected[indices, None])[:, 0] - logits.logsumexp(-1)
        predicted[indices] = logits.argmax(-1).where(scores[indices].isfinite(), -1)
    sizes = [len(question.answer) for question in questions]
    return [
        AnswerScore(tuple(tokens.tolist()) == question.answer, float(score.mean()), int(tokens[0]))
        for question, tokens, score in zip(
            questions, predicted.cpu().split(sizes), scores.cpu().split(sizes), strict=True
        )
    ]


def predict_next_tokens(runner: ModelRunner, prompts: Sequence[Tokens]) -> list[int]:
    return [answer.first_token for answer in score_answers(runner, [Question(prompt, (0,)) for prompt in prompts])]
