"""Classify each neuron from its activations and attributions, with no dependence on a model or a ledger."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from ledger import Array
from scanner.neurons.probes import MIN_UNITS, ProbeDesign
from scanner.neurons.settings import Settings
from scanner.neurons.statistics import Moments, WelchTest, compute_kappa, run_welch_test

# Below this fraction of its layer's mean magnitude, a neuron's contribution is lost in float32 rounding.
_DEAD_THRESHOLD = 1e-6
_MIN_HALF_UNITS = MIN_UNITS // 2


class Verdict(IntEnum):
    """Catalogs store these numbers."""

    FIRST_CLASS = 0
    SECOND_CLASS = 1
    NOT_FINITE = 2
    DEAD = 3
    NOT_SIGNIFICANT = 4
    HALVES_DISAGREE = 5
    LAYER_UNRELIABLE = 6
    TOO_FEW_TOKENS = 7
    ATTRIBUTION_NOT_POSITIVE = 8

    @property
    def reason(self) -> str:
        """Why the scan abstains, or the empty string for a labelled neuron."""
        return self.name.lower().replace("_", " ") if self > Verdict.SECOND_CLASS else ""


class Observation(NamedTuple):
    """What one prompt shows. Neurons are concatenated by layer, and within a layer by FFN."""

    magnitudes: Array  # [neuron], at the last token; zero in an expert that this token isn't routed to
    is_routed: Array  # [FFN]: whether the FFN computes the last token
    attributions: Array | None = None  # [neuron]
    next_token: int | None = None  # the most probable one


class Findings(NamedTuple):
    means: Array  # [class, neuron]
    t: Array
    df: Array
    halves: Array  # [half, neuron]: 1 for the first class, -1 for the second, 0 for neither
    verdict: Array
    kappa: Array  # [layer]
    attribution: Array  # [class, neuron]; NaN for a class with too few answers
    observations: Array  # [class, FFN]: the number of units with a last token that the FFN computes


# Such neurons get the verdict NOT_FINITE or TOO_FEW_TOKENS, so numpy's warnings would add nothing.
@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def classify_neurons(
    design: ProbeDesign,
    observations: Iterable[Observation],
    layers: Sequence[Sequence[int]],
    settings: Settings,
    ablated: Array | None = None,
) -> Findings:
    """`observations` yields one for each of `design.probes` in turn, and none is kept in memory.

    `layers` has the widths of each layer's FFNs, and `ablated` marks neurons whose output weights are all zero.
    Attribution can only remove a label, so the activation test alone bounds the false-label rate.
    """
    widths, layer_widths = [width for layer in layers for width in layer], [sum(layer) for layer in layers]
    totals = _Totals(design, observations, widths)
    moments, layer_starts = totals.moments, np.cumsum(layer_widths)[:-1]
    first, second = (moments[class_index, 0] + moments[class_index, 1] for class_index in (0, 1))
    is_tested = np.repeat(totals.ffn_counts.min((0, 1)) >= _MIN_HALF_UNITS, widths)
    test = WelchTest(*(np.where(is_tested, values, np.nan) for values in run_welch_test(first, second)))
    direction = test.compute_direction(settings.alpha / sum(widths))

    max_means, finite = np.maximum(first.mean, second.mean), np.isfinite(test.t)
    layer_sums = [layer.sum() for layer in np.split(np.where(finite, max_means, 0), layer_starts)]
    layer_means = np.divide(layer_sums, [layer.sum() for layer in np.split(is_tested, layer_starts)])
    dead = max_means <= _DEAD_THRESHOLD * np.repeat(layer_means, layer_widths)
    if ablated is not None:
        dead |= ablated

    halves = np.stack(
        [run_welch_test(moments[0, half], moments[1, half]).compute_direction(settings.half_level) for half in (0, 1)]
    )
    halves[:, dead | ~finite] = 0
    by_layer = zip(np.split(halves, layer_starts, axis=1), np.split(is_tested, layer_starts), strict=True)
    kappas = np.array([compute_kappa(*layer[:, mask]) for layer, mask in by_layer])

    labels = (direction < 0).astype(int)
    has_answers = totals.answer_counts.min(1) >= _MIN_HALF_UNITS
    is_positive = (totals.attribution_sums > 0).all(1) | ~has_answers[:, None]
    abstentions = {
        Verdict.TOO_FEW_TOKENS: ~is_tested,
        Verdict.NOT_FINITE: ~finite,
        Verdict.DEAD: dead,
        Verdict.NOT_SIGNIFICANT: direction == 0,
        Verdict.HALVES_DISAGREE: (halves != direction).any(0),
        Verdict.LAYER_UNRELIABLE: ~np.repeat(kappas >= settings.min_kappa, layer_widths),
        Verdict.ATTRIBUTION_NOT_POSITIVE: ~labels.choose(is_positive),
    }
    verdict = np.select(list(abstentions.values()), list(abstentions), default=labels).astype(np.uint8)
    ffn_counts = totals.ffn_counts.sum(1)
    means = np.where(np.repeat(ffn_counts, widths, axis=1), [first.mean, second.mean], np.nan).astype(np.float32)
    attribution = totals.attribution_sums.sum(1) / np.where(has_answers, totals.answer_counts.sum(1), np.nan)[:, None]
    return Findings(means, test.t, test.df, halves, verdict, kappas, attribution.astype(np.float32), ffn_counts)


class _Totals:
    """Statistics of the units, by class and half.

    An expert's magnitudes are conditional on routing. Counting other tokens as zeros would label all the neurons of an
    expert that one class is routed to more often, and the zeros' low variance would invalidate the test.
    """

    def __init__(self, design: ProbeDesign, observations: Iterable[Observation], widths: Sequence[int]) -> None:
        zeros, remaining = np.zeros(sum(widths)), iter(observations)
        self.moments = dict.fromkeys(product((0, 1), (0, 1)), Moments(0, zeros, zeros))
        self.ffn_counts = np.zeros((2, 2, len(widths)), np.int64)
        self.answer_counts = np.zeros((2, 2), np.int64)
        self.attribution_sums = np.zeros((2, 2, len(zeros)))
        for unit in design.units:
            key, answer_count = (unit.class_index, unit.half), 0
            magnitudes, token_counts, attributions = zeros, np.zeros(len(widths), np.int64), zeros
            for observation in islice(remaining, len(unit.probes)):
                magnitudes, token_counts = magnitudes + observation.magnitudes, token_counts + observation.is_routed
                if observation.attributions is not None:
                    attributions, answer_count = attributions + observation.attributions, answer_count + 1
            # A scalar count, which every model without experts has, halves the arithmetic.
            count = int(token_counts[0]) if np.ptp(token_counts) == 0 else np.repeat(token_counts, widths)
            self.moments[key] += Moments(np.minimum(count, 1), magnitudes / np.maximum(count, 1), zeros)
            self.ffn_counts[key] += token_counts > 0
            if answer_count:
                self.answer_counts[key] += 1
                self.attribution_sums[key] += attributions / answer_count
