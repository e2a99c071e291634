"""What a trial measures: one number for each example, so that arms can be compared in pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ledger import Refused, UsageError
from surgery.data.datasets import Examples, count_examples
from surgery.data.facts import Control, Fact
from surgery.data.tokenization import Question, TextEncoder
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.modes import use_mode
from surgery.runtime.sequences.batching import pad_rows, require_context_length, split_windows

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Metric:
    """A measurement with one number for each example. Calling it on a model returns them as a float64 array.

    Raises:
        UsageError: `data` has fewer than 2 examples, or `measure` doesn't return one number for each.
        Refused: A number isn't finite.
    """

    name: str
    measure: Callable[[Any, Any], Any]
    """From the model and all of `data`, a number for each example. It runs in evaluation mode, with no gradient."""
    data: Examples = field(repr=False)
    better: Literal["higher", "lower"] = "higher"
    arms: Sequence[str] | None = None
    """The arms in which it is measured. By default all."""

    def __post_init__(self) -> None:
        if self.better not in ("higher", "lower"):
            raise UsageError(f"`better` is higher or lower, not {self.better!r}")
        if self.arms is not None:
            object.__setattr__(self, "arms", (self.arms,) if isinstance(self.arms, str) else tuple(self.arms))
            if not self.arms:
                raise UsageError(f"the metric {self.name} is measured in no arm")
        if count_examples(self.data) < 2:
            raise UsageError(f"the metric {self.name} needs 2 or more examples, to give an interval")

    def __call__(self, model: nn.Module) -> Values:
        with torch.no_grad(), use_mode(model, training=False), use_fast_kernels(model):
            result = self.measure(model, self.data)
        values = np.array(result.detach().cpu().double().numpy() if isinstance(result, Tensor) else result, np.float64)
        if values.shape != (count_examples(self.data),):
            raise UsageError(
                f"the metric {self.name} must give one number for each of its {count_examples(self.data)} examples, "
                f"not an array of shape {list(values.shape)}"
            )
        if not np.isfinite(values).all():
            raise Refused(f"the metric {self.name} gave values that aren't finite")
        return values

    @classmethod
    def loss(cls, windows: Tensor, name: str = "loss") -> "Metric":
        """Each window's mean next-token loss in nats. Perplexity is e to the power of their mean."""
        return cls(name, compute_window_losses, windows, "lower")

    @classmethod
    def answers(cls, tokenizer: Any, rows: Sequence[Fact | Control], name: str = "answers") -> "Metric":
        """1 where greedy decoding of the prompt gives the fact's target or the control's answer, and else 0."""
        encoder = TextEncoder(tokenizer)
        encoded = [
            encoder.encode_question(row.prompt, row.target if isinstance(row, Fact) else row.answer) for row in rows
        ]
        return cls(name, _check_answers, encoded)


def compute_token_losses(model: Any, tokens: Tensor) -> Tensor:
    """The next-token loss at each position, [rows, length - 1]."""
    require_context_length(model, tokens.shape[1])
    tokens = tokens.to(model.device)
    logits = model(tokens[:, :-1], use_cache=False).logits
    losses = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), reduction="none")
    return losses.view(len(tokens), -1)


def compute_window_losses(model: Any, windows: Tensor) -> Tensor:
    return torch.cat([compute_token_losses(model, batch).double().mean(1) for batch in split_windows(windows)])


def _check_answers(model: Any, rows: Sequence[Question]) -> list[bool]:
    padded, _ = pad_rows([question.input_tokens for question in rows])
    require_context_length(model, padded.shape[1])
    predictions = torch.cat(
        [model(batch.to(model.device), use_cache=False).logits.argmax(-1) for batch in split_windows(padded)]
    )
    pairs = zip(predictions.tolist(), rows, strict=True)
    return [tuple(predicted[len(prompt) - 1 :][: len(answer)]) == answer for predicted, (prompt, answer) in pairs]
