"""Confidence intervals, 95% unless another level is given.

scipy.stats takes a second to import, so the functions import it when they are called. The bootstraps take their
resamples from the caller, unlike scipy's, since several statistics, tasks or models must share the same resamples.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 if the interval contains zero."""
        return (self.low > 0) - (self.high < 0)


class Estimate(NamedTuple):
    """A value, with its interval if there is enough data for one."""

    value: float
    low: float | None
    high: float | None


def proportion(correct: np.ndarray) -> Estimate:
    """The share of correct items, with Wilson's interval, which stays sound for few items and scores near 0 or 1."""
    from scipy import stats

    low, high = stats.binomtest(int(correct.sum()), len(correct)).proportion_ci(CONFIDENCE, "wilson")
    return Estimate(float(correct.mean()), float(low), float(high))


def sample_mean(values: np.ndarray) -> Estimate:
    """The mean, with the normal interval if there is more than one value."""
    mean = float(values.mean())
    if len(values) < 2 or not math.isfinite(mean):
        return Estimate(mean, None, None)
    radius = standard_errors() * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, mean - radius, mean + radius)


def mean_of_estimates(parts: Sequence[Estimate]) -> Estimate:
    """The mean of independent estimates. Their margins add in quadrature, on each side."""
    mean = fmean(part.value for part in parts)
    below = math.hypot(*(part.value - part.low for part in parts if part.low is not None))
    above = math.hypot(*(part.high - part.value for part in parts if part.high is not None))
    return Estimate(mean, mean - below / len(parts), mean + above / len(parts))


@lru_cache(maxsize=1024)
def standard_errors(freedom: float = math.inf, confidence: float = CONFIDENCE) -> float:
    """How many standard errors an interval reaches to each side: Student's t, or the normal's 1.96."""
    from scipy import stats

    return float(stats.t.ppf((1 + confidence) / 2, freedom))


def t_interval(*samples: np.ndarray, confidence: float = CONFIDENCE) -> Interval:
    """An interval for the sum of independent samples' means: Student's for one sample, and Welch's for more."""
    mean = float(sum(sample.mean() for sample in samples))
    variances = [float(sample.var(ddof=1)) / len(sample) for sample in samples]
    if not (total := sum(variances)):
        return Interval(mean, mean)
    freedom = 1 / sum((part / total) ** 2 / (len(sample) - 1) for part, sample in zip(variances, samples, strict=True))
    radius = standard_errors(freedom, confidence) * math.sqrt(total)
    return Interval(mean - radius, mean + radius)


def resample_weights(count: int, resamples: int, seed: int) -> np.ndarray:
    """Each item's share in each bootstrap resample, [resamples, count]. Equal seeds and counts give equal resamples."""
    return np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), resamples) / count


def percentiles(resampled: np.ndarray, confidence: float = CONFIDENCE) -> np.ndarray:
    """The bootstrap's interval, [2, ...], from a statistic's value in each resample, [resamples, ...]."""
    tail = (1 - confidence) / 2
    return np.quantile(resampled, [tail, 1 - tail], axis=0)
