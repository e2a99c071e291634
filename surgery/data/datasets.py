"""The examples that training and metrics run on, and text as windows of tokens."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledger import StrPath, UsageError
from surgery.data.tables import read_text
from surgery.data.tokenization import TextEncoder

DEFAULT_WINDOW_LENGTH = 128
_MAX_CHUNK_CHARACTERS = 2_000_000
_MAX_CHARACTERS_PER_TOKEN = 16

Examples = Tensor | Mapping[str, Tensor] | Sequence[Any]
"""A tensor with a row for each example, a dict of such tensors, or a list."""


def count_examples(examples: Examples) -> int:
    lengths = {len(column) for column in (examples.values() if isinstance(examples, Mapping) else [examples])}
    if len(lengths) != 1:
        raise UsageError(f"each column of the data needs a row for each example, and they have {sorted(lengths)} rows")
    return lengths.pop()


def select_examples(examples: Examples, rows: Sequence[int]) -> Any:
    if isinstance(examples, Mapping):
        return {name: select_examples(column, rows) for name, column in examples.items()}
    return examples[list(rows)] if isinstance(examples, Tensor | np.ndarray) else [examples[row] for row in rows]


def windows(tokenizer: Any, text: str, length: int = DEFAULT_WINDOW_LENGTH, limit: int | None = None) -> Tensor:
    """Split a text into windows of tokens that don't overlap.

    Args:
        tokenizer: A transformers tokenizer. What it puts before a text starts every window.
        text: The text.
        length: Tokens in each window.
        limit: The maximum number of windows. If the text has more, they are spread over all of it.

    Returns:
        Token ids [windows, length].

    Raises:
        UsageError: The text is too short for one window, or `length` or `limit` is too small.
    """
    prefix = list(TextEncoder(tokenizer).prefix_tokens)
    text_length = length - len(prefix)
    if length < 2 or text_length < 1 or (limit is not None and limit < 1):
        raise UsageError("a window needs 2 tokens or more, with room for text, and their number must be positive")
    # A long text goes to the tokenizer in chunks, and only as much of it as is used.
    chunk_size = (
        _MAX_CHARACTERS_PER_TOKEN * text_length
        if limit and len(text) > _MAX_CHARACTERS_PER_TOKEN * text_length * limit
        else None
    )
    chunk_count = limit if limit and chunk_size else len(text) // _MAX_CHUNK_CHARACTERS + 1
    boundaries = [
        max(offset, text.find(" ", offset, offset + 32))
        for offset in (index * len(text) // chunk_count for index in range(chunk_count))
    ]
    chunks = [
        text[start:end][:chunk_size]
        for start, end in itertools.pairwise([boundaries[0] if chunk_size else 0, *boundaries[1:], len(text)])
    ]
    encoded = tokenizer(chunks, add_special_tokens=False, verbose=False)["input_ids"]
    rows = [
        ids[start : start + text_length]
        for ids in encoded
        for start in range(0, len(ids) - text_length + 1, text_length)
    ]
    if not rows:
        raise UsageError(f"the text is too short for one window of {length} tokens")
    row_count = min(limit or len(rows), len(rows))
    return torch.tensor([prefix + rows[index * len(rows) // row_count] for index in range(row_count)])


def read_windows(
    tokenizer: Any, path: StrPath, length: int = DEFAULT_WINDOW_LENGTH, limit: int | None = None
) -> Tensor:
    """`windows` of the UTF-8 file at `path`. Raises `UsageError` if it can't be read."""
    return windows(tokenizer, read_text(Path(path)), length, limit)
