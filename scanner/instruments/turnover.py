"""Turnover: how much a state changes between repeated applications of a block."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ledger import Json, UsageError
from scanner.instruments import sites
from scanner.instruments.results import Measurement, Target, draw_bars
from scanner.instruments.sites import Inputs, Patterns
from surgery.toolkit import get_state

_AXIS_LABEL = "change, as a share of the state's norm"


@dataclass(frozen=True)
class TurnoverRow:
    module: str
    application: int
    """Counted from 1 within each call of the model."""
    turnover: float
    """|new - old| / max(|new|, |old|), averaged over positions: 0 is no change, and 2 a reversal."""
    cosine: float


class Turnover(Measurement[TurnoverRow]):
    """The result of `turnover`, with one row for each application of each block."""

    instrument = "turnover"

    def _format_rows(self) -> Iterator[tuple[object, ...]]:
        yield "module", "application", "turnover", "cosine"
        yield from ((row.module, row.application, f"{row.turnover:.4f}", f"{row.cosine:.4f}") for row in self.rows)

    def _draw_rows(self, axes: Any) -> None:
        names = list(dict.fromkeys(row.module for row in self.rows))
        if len(names) == len(self.rows):
            draw_bars(axes, self.rows, [row.turnover for row in self.rows])
            axes.set_xlabel(_AXIS_LABEL)
            return
        series = ([(row.application, row.turnover) for row in self.rows if row.module == name] for name in names)
        lines = [axes.plot(*zip(*points, strict=True), marker="o")[0] for points in series]
        for text in axes.legend(lines, names, frameon=False).get_texts():
            text.set_parse_math(False)
        axes.set(xlabel="application", ylabel=_AXIS_LABEL, ylim=(0, None))
        axes.locator_params("x", integer=True)


def turnover(
    target: Target, inputs: Inputs, blocks: Patterns = (), *, part: int = 0, mask: Tensor | None = None
) -> Turnover:
    """Compare each output of a block with its previous output, and its first output with its input.

    Args:
        target, inputs, mask: As for `census`.
        blocks: Patterns of modules that take and return a state. By default a language model's layers.
        part: The state's index, if a block takes and returns several.

    Returns:
        A row for each application of each block.

    Raises:
        UsageError: A pattern matches nothing, a block is never applied, or its state changes shape.
        Refused: As for `census`.
    """

    def measure_model(model: Any) -> tuple[list[TurnoverRow], Json]:
        patterns = blocks or [layer.path for layer in sites.require_adapter(model).layers]
        roots = {model, model.get_decoder()} if sites.is_language_model(model) else {model}
        recorders = []
        with ExitStack() as hooks:
            for site in sites.find_sites(model, patterns):
                recorders.append(recorder := _StateRecorder(site.name, part, mask))
                for root in roots:
                    hooks.enter_context(root.register_forward_pre_hook(recorder.reset_state))
                hooks.enter_context(site.module.register_forward_pre_hook(recorder.record_input, with_kwargs=True))
                hooks.enter_context(site.module.register_forward_hook(recorder.record_output))
            sites.run_model(model, inputs, mask)
        return [row for recorder in recorders for row in recorder.build_rows()], {"part": part}

    return Turnover.measure_and_record(target, measure_model)


class _StateRecorder:
    def __init__(self, name: str, part: int, mask: Tensor | None) -> None:
        self._name, self._part, self._mask = name, part, mask
        self._totals: dict[int, Tensor] = {}
        self.reset_state()

    def reset_state(self, *_: Any) -> None:
        self._application = 0
        self._previous: Tensor | None = None

    def record_input(self, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = next(iter((*args, *kwargs.values())[self._part :]), None)
        if not self._application and isinstance(state, Tensor):
            self._previous = state.clone()

    def record_output(self, _module: nn.Module, _args: Any, output: Any) -> None:
        state = get_state(output, self._name, self._part)
        self._application += 1
        if self._previous is not None and self._previous.shape == state.shape:
            new, old = (sites.flatten_positions(x.to(state.device), self._mask) for x in (state, self._previous))
            max_norms = torch.maximum(new.norm(dim=-1), old.norm(dim=-1)).clamp(min=torch.finfo().tiny)
            changes, cosines = (new - old).norm(dim=-1) / max_norms, torch.cosine_similarity(new, old, dim=-1)
            sites.add_to_totals(self._totals, self._application, changes, cosines)
        elif self._application > 1:
            raise UsageError(f"the state of {self._name} changes its shape between applications")
        self._previous = state.clone()

    def build_rows(self) -> list[TurnoverRow]:
        if not self._totals:
            raise UsageError(f"{self._name} was never applied to a state of the shape that it returns")
        return [
            TurnoverRow(self._name, application, float(change / count), float(cosine / count))
            for application, (change, cosine, count) in sorted(self._totals.items())
        ]
