"""Group token rows into batches of bounded size, and pad them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ledger import UsageError
from surgery.architectures.config import get_context_length

TokenRows = Sequence[Sequence[int]]

_WINDOW_BATCH_TOKENS = 512  # Their logits take 100 MB with a vocabulary of 50,000.


def split_batches(rows: TokenRows, max_tokens: int, max_rows: int | None = None) -> Iterator[slice]:
    """Consecutive slices of `rows` that have at most `max_tokens` once padded. A longer row is a batch of its own."""
    start, max_length = 0, 0
    for end, row in enumerate(rows):
        max_length = max(max_length, len(row))
        if end > start and (end - start == max_rows or max_length * (end + 1 - start) > max_tokens):
            yield slice(start, end)
            start, max_length = end, len(row)
    if rows:
        yield slice(start, len(rows))


def split_windows(windows: Tensor, max_tokens: int = _WINDOW_BATCH_TOKENS) -> Sequence[Tensor]:
    """Batches of `windows` [rows, length], whose rows have equal length."""
    batches: Sequence[Tensor] = windows.split(max(1, max_tokens // windows.shape[1]))
    return batches


def pad_rows(rows: TokenRows) -> tuple[Tensor, Tensor]:
    """Tokens [rows, length] padded on the right, and a mask that is true at the real ones.

    A causal model never attends to later positions, so it needs no attention mask for this padding.
    """
    lengths = [len(row) for row in rows]
    max_length = max(lengths)
    tokens = torch.tensor([[*row, *[0] * (max_length - len(row))] for row in rows], dtype=torch.long)
    return tokens, torch.arange(max_length) < torch.tensor(lengths)[:, None]


def require_context_length(model: torch.nn.Module, length: int) -> None:
    if length > (context_length := get_context_length(model.config)):
        raise UsageError(f"a row of {length:,} tokens is longer than the model's context of {context_length:,}")
