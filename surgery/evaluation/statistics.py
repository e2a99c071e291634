"""Confidence intervals."""

from ledger import Estimate
from surgery.evaluation.metrics import Values


def estimate_mean(values: Values, confidence: float = 0.95) -> Estimate:
    """The mean with Student's interval. Given the differences of two arms, that is the paired interval."""
    from scipy.special import stdtrit  # The t quantile, without the second that importing scipy.stats takes.

    mean, standard_error = float(values.mean()), float(values.std(ddof=1)) / len(values) ** 0.5
    half_width = float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * standard_error
    return Estimate(mean, mean - half_width, mean + half_width)
