import numpy as np
import pytest
from scipy import stats

from scanner.neurons.statistics import Moments, compute_kappa, compute_threshold, run_welch_test

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.gamma(2, 1.4, (23, 500)), RNG.gamma(2, 1, (40, 500))


def test_merged_moments_equal_those_of_the_union():
    shifted = FIRST + 1e6
    for split_index in range(1, len(FIRST)):
        merged = Moments.from_observations(shifted[:split_index]) + Moments.from_observations(shifted[split_index:])
        np.testing.assert_allclose(merged.mean, shifted.mean(0))
        np.testing.assert_allclose(merged.squared_deviations / 22, FIRST.var(0, ddof=1), rtol=1e-7)


def test_welch_equals_scipy():
    actual, expected = (
        run_welch_test(Moments.from_observations(FIRST), Moments.from_observations(SECOND)),
        stats.ttest_ind(FIRST, SECOND, equal_var=False),
    )
    np.testing.assert_allclose([actual.t, actual.df, actual.p], [expected.statistic, expected.df, expected.pvalue])
    directions = np.sign(expected.statistic) * (expected.pvalue < 0.01)
    assert 0 < np.count_nonzero(directions) < 500
    np.testing.assert_array_equal(actual.compute_direction(0.01), directions)


@pytest.mark.parametrize("df", [7, 254])
def test_the_threshold_follows_the_neurons_and_the_degrees_of_freedom(df):
    assert compute_threshold(0.05 / 196_608, df) == pytest.approx(stats.t.isf(0.025 / 196_608, df))


def test_a_constant_difference_is_significant_unless_it_is_rounding_error():
    first, second = np.full((10, 2), [1 + 1e-7, 2]), np.ones((10, 2))
    assert run_welch_test(Moments.from_observations(first), Moments.from_observations(second)).compute_direction(
        1e-7
    ).tolist() == [0, 1]


def test_kappa_discounts_chance():
    # 70% agree where chance gives 50%.
    first, second = np.repeat([1, 1, 0, 0], [20, 5, 10, 15]), np.repeat([1, 0, 1, 0], [20, 5, 10, 15])
    assert compute_kappa(first, second) == pytest.approx(0.4)
    assert np.isnan(compute_kappa(np.zeros(9), np.zeros(9)))
