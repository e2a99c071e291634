"""Plots of a catalog and of a causal trace."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from scanner.causal.tracing import Trace
    from scanner.neurons.catalog import Catalog

# Distinguishable with any colour vision deficiency.
_BLUE, _ORANGE, _GREY = "#0072b2", "#e69f00", "#b0b0b0"
_SITE_COLOURS = {"residual": "Purples", "ffn": "Greens", "attention": "Reds"}


def plot_catalog(catalog: "Catalog") -> Figure:
    """Return a matplotlib figure of the number of labelled neurons and the split-half kappa in each layer."""
    summary, layers = catalog.summarize(), np.arange(len(catalog.widths))
    figure = Figure(figsize=(8, 5.5), dpi=150, layout="constrained")
    count_axes, kappa_axes = figure.subplots(2, 1, sharex=True, height_ratios=(3, 2))
    totals = np.zeros(len(layers))
    bars = []
    for label, colour in zip(catalog.classes, (_BLUE, _ORANGE), strict=True):
        heights = [layer["labels"][label] for layer in summary["layers"]]
        bars.append(count_axes.bar(layers, heights, bottom=totals, color=colour))
        totals = totals + heights
    for text in count_axes.legend(bars, catalog.classes, frameon=False).get_texts():
        text.set_parse_math(False)
    title = f"{summary['labelled']:,} of {summary['neurons']:,} neurons labelled"
    count_axes.set(ylabel="labelled neurons", title=title, ylim=(0, max(1, totals.max()) * 1.1))

    min_kappa = catalog.settings.min_kappa
    kappa_axes.bar(layers, catalog.kappa, color=np.where(catalog.kappa >= min_kappa, "#404040", _GREY))
    kappa_axes.axhline(min_kappa, color="black", linestyle="--", linewidth=1, label=f"reliable from {min_kappa:g}")
    kappa_axes.set(xlabel="layer", ylabel="kappa between halves", ylim=(np.nanmin([0, *catalog.kappa]), 1))
    kappa_axes.legend(frameon=False, loc="upper left")
    count_axes.locator_params("y", integer=True)
    kappa_axes.locator_params("x", integer=True)
    for axes in (count_axes, kappa_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_trace(trace: "Trace") -> Figure:
    """Return a matplotlib heat map of `trace.restored`. An asterisk marks the subject's tokens."""
    figure = Figure(figsize=(7, 1.5 + 0.3 * len(trace.tokens)), dpi=150, layout="constrained")
    axes = figure.subplots()
    restored = trace.restored
    # The colour scale includes the clean probability, so that a small effect isn't magnified.
    low, high = min(trace.corrupted, trace.clean), max(trace.corrupted, trace.clean, restored.max())
    image = axes.imshow(restored, aspect="auto", cmap=_SITE_COLOURS[trace.site], vmin=low, vmax=high)
    axes.set_yticks(range(len(trace.tokens)), trace.format_tokens(), parse_math=False)
    axes.locator_params("x", integer=True)
    axes.set_xlabel("layer" if trace.window == 1 else f"centre of {trace.window} restored layers")
    axes.set_title(f"Restoring the {trace.site} output: clean {trace.clean:.3g}, corrupted {trace.corrupted:.3g}")
    figure.colorbar(image).set_label(f"p({trace.answer})", parse_math=False)
    return figure
