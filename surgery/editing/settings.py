"""The options of an edit, declared once for the API, the command line and the record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ledger import Criterion, UsageError
from surgery.editing.registry import METHODS


def _define_option(default: Any, help: str, **click_options: Any) -> Any:
    return field(default=default, metadata={"help": help, **click_options})


@dataclass(frozen=True)
class Settings:
    """How facts are written into the weights. Each field is a keyword of `edit` and an option of the command.

    Raises:
        UsageError: A value has the wrong type or is out of range.
    """

    method: str | None = _define_option(
        None, f"One of {', '.join(METHODS)}. Default: descent if the model has a chat template, else memit."
    )
    layers: Sequence[int] | None = _define_option(
        None, "The layers to edit, such as 3-7 or 2,4. Default: by the model's size."
    )
    strength: float = _define_option(1.0, "Scales the values. More reaches more paraphrases, and disturbs more.")
    steps: int = _define_option(28, "Steps of gradient descent for each value.")
    seed: int = _define_option(0, "The same weights, facts and seed give the same bytes on one machine.")
    templates: str = _define_option("en", "The contexts to train in: en, pt, or a file of your own.")
    corpus: str | None = _define_option(None, "A UTF-8 file of reference text. Default: the model's own samples.")
    tokens: int | None = _define_option(
        None, "How many tokens of reference text to measure. Default: by the model's width and its facts.", type=int
    )

    def __post_init__(self) -> None:
        if self.method not in (None, *METHODS):
            raise UsageError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        for name, minimum, maximum in (("steps", 1, 10_000), ("seed", 0, 2**32 - 1), ("tokens", 1024, 10_000_000)):
            value = getattr(self, name)
            if (name, value) != ("tokens", None) and (type(value) is not int or not minimum <= value <= maximum):
                raise UsageError(f"{name} must be an integer from {minimum:,} to {maximum:,}, not {value!r}")
        if not isinstance(self.strength, int | float) or not 0 < self.strength < math.inf:
            raise UsageError(f"strength must be a positive number, not {self.strength!r}")
        if self.layers is not None:
            layers = list(self.layers) if isinstance(self.layers, Sequence) else [self.layers]
            if not layers or any(type(layer) is not int for layer in layers):
                raise UsageError(f"layers must be one or more integers, not {self.layers!r}")
            if self.method == "rome" and len(set(layers)) > 1:
                raise UsageError(f"rome edits one layer, and layers is {layers}: name one, or use another method")
            object.__setattr__(self, "layers", tuple(sorted(set(layers))))


@dataclass(frozen=True)
class Gate:
    """The limits that the rounded weights must meet before anything is written.

    Raises:
        UsageError: A limit isn't finite, is negative, or is a minimum share above 1.
    """

    min_installed: float = _define_option(0.9, "Minimum share of the new facts that greedy decoding gives.")
    min_kept: float = _define_option(0.9, "Minimum share of the earlier facts that it still gives.")
    min_controls: float = _define_option(1.0, "Minimum share of the controls that held before and still do.")
    max_drift: float = _define_option(0.1, "Maximum divergence from the anchor on held-out text, in nats a token.")
    max_attractor: float = _define_option(0.25, "Maximum share of unrelated prompts that one token may take over.")
    max_repetition: float = _define_option(0.05, "Maximum rise in the share of held-out text answered with an echo.")
    max_loops: float = _define_option(0.1, "Maximum share of the new facts' replies that repeat themselves.")
    max_growth: float = _define_option(1.0, "Maximum distance of a matrix from the anchor's, relative to its norm.")
    min_stops: float = _define_option(0.6, "Minimum share of the new facts' chat replies that still end.")
    min_related: float = _define_option(0.5, "Minimum share of other questions about a subject that keep their answer.")
    min_neighbours: float = _define_option(0.5, "The same for the facts' prompts about similar subjects.")

    def __post_init__(self) -> None:
        for criterion in self.criteria:
            if criterion.threshold < 0 or (criterion.comparison == ">=" and criterion.threshold > 1):
                raise UsageError(f"no edit can meet {criterion}: shares run from 0 to 1")

    @property
    def criteria(self) -> tuple[Criterion, ...]:
        return tuple(
            Criterion(limit.name[4:], ">=" if limit.name.startswith("min") else "<=", getattr(self, limit.name))
            for limit in fields(self)
        )
