"""Confidence intervals and significance tests.

SciPy is slow to import, so it is imported only by the functions that need it.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The confidence of every interval.
CONFIDENCE = 0.95
_UPPER_QUANTILE = (1 + CONFIDENCE) / 2
_Z = NormalDist().inv_cdf(_UPPER_QUANTILE)

Interval = tuple[float, float] | tuple[None, None]


def share_interval(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's interval for a share of `count` trials. It also holds near 0 and 1."""
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    spread = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return (centre - spread if share > 0 else 0.0), (centre + spread if share < 1 else 1.0)


def bounded_mean_interval(values: NDArray[Any]) -> tuple[float, float]:
    """Return an interval for the mean of independent values in 0..1.

    For zeros and ones it is Wilson's. Values in between vary less, and so count as more trials.
    """
    mean, count = float(values.mean()), len(values)
    most_variance = mean * (1 - mean)
    # Two values of the greatest variance are added, since a few values may agree by chance.
    variance = (count * float(values.var()) + 2 * most_variance) / (count + 2)
    return share_interval(mean, count * most_variance / variance if variance else count)


def mean_interval(values: NDArray[Any]) -> Interval:
    """Return an interval for the mean of independent values, or Nones for a single value.

    It is Student's, with Hall's correction for skewness. Most of a squared error comes from a few
    inputs, so a symmetric interval would often end too low.
    """
    from scipy.special import stdtrit

    count, mean = len(values), float(values.mean())
    if count < 2:
        return None, None
    if not (deviation := float(values.std(ddof=1))):
        return mean, mean
    skew = float(np.mean(((values - mean) / deviation) ** 3)) / math.sqrt(count)
    t = float(stdtrit(count - 1, _UPPER_QUANTILE))
    ends = np.array([t, -t]) - skew / 6
    if abs(skew) > 1e-9:
        ends = 3 * (np.cbrt(1 + skew * ends) - 1) / skew
    low, high = mean - ends * deviation / math.sqrt(count)
    return max(float(low), 0.0 if values.min() >= 0 else -math.inf), float(high)


def error_interval(errors: NDArray[Any]) -> Interval:
    """Return `mean_interval` for errors, but count the largest twice for the upper end.

    A sample often lacks the rare large errors, and then shows too little skewness.
    """
    (low, high), (_, higher) = map(mean_interval, (errors, np.append(errors, errors.max())))
    if low is None or high is None or higher is None:
        return None, None
    return low, max(high, higher)


def sign_test(heads: int, tails: int) -> float:
    """Return the probability of at least `heads` heads in `heads + tails` throws of a fair coin.

    This is the p-value of the exact one-sided sign test, and of McNemar's test.
    """
    throws, ways, total = heads + tails, 1, 0
    for count in range(tails + 1):
        total += ways  # There are this many ways to throw exactly `count` tails.
        ways = ways * (throws - count) // (count + 1)
    return float(total / 2**throws)


def paired_test(losses: NDArray[np.float64]) -> float:
    """Return the chance that an equally good model would lose so much on these seeds.

    If all losses and gains have one size, this is McNemar's exact test. Otherwise their sum is
    tested, since a model may lose a little on many seeds and gain as much on a few.
    """
    losses = losses[losses != 0].clip(-1e100, 1e100)
    if np.allclose(np.abs(losses), np.abs(losses[:1]), atol=0):
        return sign_test(int((losses > 0).sum()), int((losses < 0).sum()))
    deviations = losses.sum() / math.sqrt(np.square(losses).sum())
    # The normal distribution would overstate what a few seeds can show.
    return max(NormalDist().cdf(-deviations), sign_test(len(losses), 0))
