"""Intervals hold the true mean about as often as they claim, and slices allow for chance."""

import numpy as np
import pytest
from scipy import stats

from fuzzcore.corpus.scores.slices import Grouping, _p_values
from fuzzcore.util.statistics import bounded_mean_interval, error_interval, mean_interval

_RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("interval", "population"),
    [
        (bounded_mean_interval, _RNG.random(10_000) < 0.95),
        (bounded_mean_interval, _RNG.binomial(5, _RNG.beta(2, 0.3, 10_000)) / 5),
        (mean_interval, _RNG.normal(-3, 1, 10_000)),
        (error_interval, _RNG.normal(size=10_000) ** 2),
        (error_interval, _RNG.laplace(size=10_000) ** 2),
    ],
)
@pytest.mark.parametrize("size", [40, 200])
def test_an_interval_holds_the_mean_in_about_95_of_100_samples(interval, population, size):
    samples = np.random.default_rng(1).choice(population, (1000, size))
    low, high = np.array([interval(sample) for sample in samples]).T
    assert 0.925 < ((low <= population.mean()) & (population.mean() <= high)).mean() < 0.98


def test_without_skewness_the_interval_is_students():
    values = np.array([-4.0, -1, 0, 1, 4])
    assert mean_interval(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert error_interval(values[:1]) == (None, None)


def test_a_slice_of_right_and_wrong_answers_gets_fishers_p_value():
    is_member = np.arange(100) < 20
    is_wrong = np.isin(np.arange(100), [*range(9), *range(90, 100)])
    p_values = _p_values(1.0 * is_wrong, Grouping(0, "site", 1 * is_member, "ab"), 0)
    assert p_values == pytest.approx([1, stats.fisher_exact([[9, 11], [10, 70]], "greater").pvalue])


def test_a_group_that_holds_nearly_all_seeds_can_be_the_weak_one():
    is_member = np.arange(300) < 290
    assert _p_values(0.2 * is_member, Grouping(0, "camera", 1 * is_member, "ab"), 0)[1] < 1e-12
