"""Streamed moments, Welch's t-test and Cohen's kappa, for every neuron at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from ledger import Array

# The relative rounding error of a float32 activation, which varies with the prompt's index in its batch.
# It is the floor of the standard error, so that a neuron that is constant up to rounding isn't significant.
_RELATIVE_ERROR = 1e-5


@dataclass(frozen=True)
class Moments:
    """The count, means and summed squared deviations of some observations. `a + b` gives those of both sets."""

    count: int | Array  # An array where neurons differ in their number of observations.
    mean: Array
    squared_deviations: Array

    @classmethod
    def from_observations(cls, observations: Array) -> "Moments":
        """From [observations, neurons]."""
        mean = observations.mean(0, dtype=np.float64)
        return cls(len(observations), mean, np.square(observations - mean).sum(0))

    def __add__(self, other: "Moments") -> "Moments":
        count, difference = self.count + other.count, other.mean - self.mean
        other_share = other.count / np.maximum(count, 1)
        correction = difference**2 * (self.count * other_share)
        squared_deviations = self.squared_deviations + other.squared_deviations + correction
        return Moments(count, self.mean + difference * other_share, squared_deviations)

    @property
    def variance_of_mean(self) -> Array:
        return self.squared_deviations / (self.count * (self.count - 1))


class WelchTest(NamedTuple):
    t: Array  # positive where the first class is the larger
    df: Array

    @property
    def p(self) -> Array:
        return np.asarray(2 * special.stdtr(self.df, -np.abs(self.t)))

    def compute_direction(self, level: float) -> Array:
        """1 or -1 where the first or the second class is larger at this two-sided level, and 0 elsewhere."""
        # Student's tails are heavier than the normal's, so most neurons are rejected without the slower `stdtr`.
        candidates = np.abs(self.t) > -special.ndtri(level / 2)
        result = np.zeros(len(self.t), dtype=np.int8)
        t, df = self.t[candidates], self.df[candidates]
        result[candidates] = np.sign(t) * (WelchTest(t, df).p < level)
        return result


def run_welch_test(first: Moments, second: Moments) -> WelchTest:
    a, b = first.variance_of_mean, second.variance_of_mean
    standard_error = np.maximum(np.sqrt(a + b), _RELATIVE_ERROR * np.maximum(first.mean, second.mean))
    df_denominator = a**2 / (first.count - 1) + b**2 / (second.count - 1)
    min_df = np.full_like(a, np.minimum(first.count, second.count) - 1)
    t = np.divide(first.mean - second.mean, standard_error, out=np.zeros_like(a), where=standard_error != 0)
    return WelchTest(t, np.divide((a + b) ** 2, df_denominator, out=min_df, where=df_denominator != 0))


def compute_threshold(level: float, df: Array) -> Array:
    """The |t| that is significant at a two-sided level."""
    return np.asarray(-special.stdtrit(df, level / 2))


def compute_kappa(first: Array, second: Array) -> float:
    """Cohen's kappa of two labellings in -1, 0 and 1. It is NaN where both give one label, or are empty."""
    if not len(first):
        return float("nan")
    expected_agreement = sum(float(np.mean(first == label) * np.mean(second == label)) for label in (-1, 0, 1))
    return (
        (float(np.mean(first == second)) - expected_agreement) / (1 - expected_agreement)
        if expected_agreement < 1
        else float("nan")
    )
