"""Severance: the change in a metric when each module's write is removed in turn."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ledger import Json, UsageError, track_progress
from scanner.instruments.layer_cache import LayerCache
from scanner.instruments.results import BLUE, GREY, Measurement, Target, draw_bars
from scanner.instruments.sites import Patterns, find_sites
from surgery import Metric
from surgery.toolkit import Site, estimate_mean, use_fast_kernels, use_seed

_MAX_UNPACKED_PASSES = 16  # With more passes, packing the weights saves time.


@dataclass(frozen=True)
class SeveranceRow:
    module: str
    severed: float
    """The metric's mean with this module severed."""
    cost: float
    """How much worse that is than the intact model. `low` and `high` are its paired confidence interval."""
    low: float
    high: float


class SeveranceResult(Measurement[SeveranceRow]):
    """The result of `severance`, with one row for each module."""

    instrument = "severance"

    def _format_interval_label(self) -> str:
        return f"{100 * self.settings['confidence']:g}% interval"

    def _format_rows(self) -> Iterator[tuple[object, ...]]:
        yield "cut", self.settings["metric"], "cost", self._format_interval_label()
        yield "(nothing)", f"{self.settings['whole']:.5g}", "", ""
        for row in self.rows:
            yield row.module, f"{row.severed:.5g}", f"{row.cost:.4g}", f"{row.low:.4g} to {row.high:.4g}"

    def _draw_rows(self, axes: Any) -> None:
        colours = [GREY if row.low <= 0 <= row.high else BLUE for row in self.rows]
        errors = [row.high - row.cost for row in self.rows]
        draw_bars(axes, self.rows, [row.cost for row in self.rows], colours, xerr=errors)
        axes.axvline(0, color="black", linewidth=0.8)
        label = f"cost in {self.settings['metric']}, with {self._format_interval_label()} (grey: it includes 0)"
        axes.set_xlabel(label, parse_math=False)


def severance(
    target: Target, metric: Metric, modules: Patterns = (), *, blocks: Patterns = (), confidence: float = 0.95
) -> SeveranceResult:
    """Sever each module in turn, as `severed` does, and measure how much worse `metric` gets.

    Args:
        target, modules, blocks: As for `census`.
        metric: Evaluated once on the intact model and once for each module, with the same seed.
        confidence: The level of each cost's interval, at least 0.5 and less than 1.

    Returns:
        A row for each module, by descending cost.

    Raises:
        UsageError: `confidence` is out of range, a pattern matches nothing, or a module is never called.
        Refused: As for `census`.
    """
    if not 0.5 <= confidence < 1:
        raise UsageError(f"confidence must be at least 0.5 and less than 1, not {confidence}")

    def measure_model(model: nn.Module) -> tuple[list[SeveranceRow], Json]:
        sites, rows = find_sites(model, modules, blocks), []
        cache, pack = LayerCache(model, metric, sites), len(sites) > _MAX_UNPACKED_PASSES
        with use_fast_kernels(model, pack=pack), track_progress("Severing", len(sites)) as advance:
            with cache.record_outputs(), use_seed(0, enforce=False):
                baseline = metric(model)
            for site in sites:
                with cache.skip_layers_below(site), _sever_site(site), use_seed(0, enforce=False):
                    values = metric(model)
                cost = estimate_mean(baseline - values if metric.better == "higher" else values - baseline, confidence)
                rows.append(SeveranceRow(site.name, float(values.mean()), cost.value, cost.low, cost.high))
                advance(1)
        settings = {"metric": metric.name, "whole": float(baseline.mean()), "examples": len(baseline)}
        return sorted(rows, key=lambda row: -row.cost), settings | {"confidence": confidence}

    return SeveranceResult.measure_and_record(target, measure_model)


@contextmanager
def severed(model: nn.Module, modules: Patterns = (), *, blocks: Patterns = ()) -> Iterator[None]:
    """Within a `with` block, make `modules` return zeros and `blocks` return their first input. No weight changes.

    Args:
        model: Any torch module.
        modules, blocks: As for `census`.

    Raises:
        UsageError: A pattern matches nothing, or the `with` block ends without a call of one of the modules.
    """
    with ExitStack() as stack:
        for site in find_sites(model, modules, blocks):
            stack.enter_context(_sever_site(site))
        yield


@contextmanager
def _sever_site(site: Site) -> Iterator[None]:
    was_called = False

    def remove_write(output: Any, state: Tensor, residual: Tensor | None) -> Any:
        nonlocal was_called
        was_called = True
        replacement = torch.zeros_like(state) if residual is None else residual
        return (replacement, *output[1:]) if isinstance(output, tuple | list) else replacement

    with site.intercept_output(remove_write):
        yield
    if not was_called:
        raise UsageError(f"{site.name} was never called, so severing it has no effect")
