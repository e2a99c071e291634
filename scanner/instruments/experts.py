"""Each routed expert's use and saliency, which is the pruning criterion of REAP (Lasby et al. 2025)."""

import csv
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple, dataclass, fields
from functools import partial
from itertools import groupby
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor, nn

from ledger import Json, UsageError
from scanner.instruments import sites
from scanner.instruments.results import Measurement, Target
from scanner.instruments.sites import Inputs
from surgery import Unsupported
from surgery.toolkit import Route, RoutedExperts, create_adapter


@dataclass(frozen=True)
class ExpertRow:
    layer: int
    expert: int
    tokens: int
    """The number of tokens routed to it."""
    share: float
    """Its fraction of the layer's (token, expert) pairs."""
    weight: float
    """The mean routing weight of its tokens, or 0 if it has none."""
    saliency: float
    """The mean over its tokens of the routing weight times the norm of its output, or 0 if it has none."""


class ExpertUsage(Measurement[ExpertRow]):
    """The result of `experts`, with one row for each routed expert."""

    instrument = "experts"

    def to_json(self) -> Json:
        """The object that the command prints with `--json`, and that the transplant step `drop_experts` reads."""
        result = super().to_json()
        result["state"], result["experts"] = self.state, result.pop("rows")
        return result

    def write_csv(self, file: TextIO) -> None:
        """Write `rows` to `file`, after a header."""
        header = [field.name for field in fields(ExpertRow)]
        csv.writer(file, lineterminator="\n").writerows([header, *map(astuple, self.rows)])

    def _format_rows(self) -> Iterator[tuple[object, ...]]:
        yield "layer", "experts", "unused", "share of tokens", "saliency", "least salient"
        for layer, group in groupby(self.rows, lambda row: row.layer):
            rows = sorted(group, key=lambda row: row.saliency)
            shares = [row.share for row in rows]
            yield (
                layer,
                len(rows),
                shares.count(0),
                f"{min(shares):.1%} to {max(shares):.1%}",
                f"{rows[0].saliency:.3g} to {rows[-1].saliency:.3g}",
                " ".join(str(row.expert) for row in rows[: min(8, max(1, len(rows) // 4))]),
            )

    def _draw_rows(self, axes: Any) -> None:
        layers, indices = [row.layer for row in self.rows], [row.expert for row in self.rows]
        grid = np.ma.masked_all((max(layers) + 1, max(indices) + 1))
        grid[layers, indices] = [row.saliency for row in self.rows]
        # Norms grow with depth, and experts are dropped within a layer, so each layer has its own scale.
        relative = grid / np.ma.median(grid, axis=1, keepdims=True)
        image = axes.imshow(relative, aspect="auto", cmap="Blues", vmin=0, vmax=3)
        axes.set(xlabel="expert", ylabel="layer")
        axes.locator_params(integer=True)
        axes.figure.colorbar(image, extend="max").set_label("saliency over the layer's median")


def experts(target: Target, inputs: Inputs, *, mask: Tensor | None = None) -> ExpertUsage:
    """Measure how often each routed expert is used, and how much it writes when it is.

    Args:
        target, inputs, mask: As for `census`. The model must be a transformers language model.

    Returns:
        A row for each routed expert, by layer and index.

    Raises:
        surgery.Unsupported: The model has no routed experts.
        UsageError: `inputs` or `mask` has the wrong shape, or no token reaches a layer.
        Refused: As for `census`.
    """

    def measure_model(model: nn.Module) -> tuple[list[ExpertRow], Json]:
        if not sites.is_language_model(model):
            raise Unsupported(f"{type(model).__name__} isn't a transformers language model")
        if mask is not None and not isinstance(inputs, Tensor):
            raise UsageError("`mask` needs `inputs` to be a tensor of tokens")
        adapter = create_adapter(model)
        layers = {layer.index: adapter.get_experts(layer.index) for layer in adapter.layers if layer.experts}
        if not layers:
            raise Unsupported(f"{adapter.architecture} has no routed experts")
        totals = {index: torch.zeros(layer.count, 3, dtype=torch.float64) for index, layer in layers.items()}
        with ExitStack() as hooks:
            for index, layer in layers.items():
                hooks.enter_context(layer.register_output_hook(partial(_add_route, layer, totals[index], mask)))
            sites.run_model(model, inputs, mask)
        return [row for index, layer_totals in totals.items() for row in _build_rows(index, layer_totals)], {}

    return ExpertUsage.measure_and_record(target, measure_model)


def _add_route(
    layer: RoutedExperts, totals: Tensor, mask: Tensor | None, route: Route, _keys: Tensor, output: Tensor
) -> None:
    """Add to the expert's row of `totals`: token count, summed weights and summed saliency."""
    norms, weights = layer.normalize_output(route, output).float().norm(dim=-1), route.weights.float()
    values = torch.stack([torch.ones_like(norms), weights, weights * norms], dim=1).cpu()
    if mask is not None:
        values = values[mask.cpu().flatten().bool()[route.token_indices.cpu()]]
    totals[route.expert] += values.double().sum(0)


def _build_rows(layer: int, totals: Tensor) -> Iterator[ExpertRow]:
    if not (pair_count := float(totals[:, 0].sum())):
        raise UsageError(f"no token was routed in layer {layer}")
    for expert, (count, weight, saliency) in enumerate(totals.tolist()):
        yield ExpertRow(layer, expert, int(count), count / pair_count, weight / (count or 1), saliency / (count or 1))
