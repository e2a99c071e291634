"""Continue a batch of texts a token at a time, for a model that `IncrementalAttention` can't run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery.data.tokenization import Tokens


class CacheDecoder:
    """Runs rows that are padded on the left through the model's own cache.

    Args:
        run_model: Takes the model's keyword arguments, and returns its output with the last position's logits.

    Attributes:
        logits: [rows, vocabulary], for each row's next token.
    """

    def __init__(self, run_model: Callable[..., Any], prompts: Sequence[Tokens], device: torch.device) -> None:
        length = max(map(len, prompts))
        tokens = torch.tensor([[*[row[0]] * (length - len(row)), *row] for row in prompts], device=device)
        self._mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in prompts], device=device)
        self._run_model = run_model
        self._run(tokens)

    def advance(self, tokens: Tensor, rows: Sequence[int]) -> None:
        """Keep only `rows`, and append one of `tokens` to each."""
        if len(rows) < len(self._mask):
            indices = torch.tensor(rows, device=self._mask.device)
            self._cache.reorder_cache(indices)
            self._mask = self._mask[indices]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._run(tokens[:, None], cache=self._cache)

    def _run(self, tokens: Tensor, **options: Any) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._run_model(input_ids=tokens, attention_mask=self._mask, position_ids=positions, **options)
        self._cache: Any = output.cache
        self.logits: Tensor = output.logits[:, -1].to(tokens.device)
