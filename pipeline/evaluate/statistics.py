"""From items to tasks to groups, with 95% intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Any, TypeVar

import numpy as np

from pipeline.evaluate.catalog import GROUPS

T = TypeVar("T")

_Z = NormalDist().inv_cdf(0.975)


def _mean(values: Sequence[Any]) -> Any:
    return sum(values) / len(values)


def roll_up(tasks: Mapping[str, T], combine: Callable[[Sequence[T]], T] = _mean) -> dict[str, T]:
    """`tasks`, with `bbh` as the mean of the `bbh/...` subtasks, and every group whose tasks are all there.

    A value may be a number, or an array such as one mean for each bootstrap resample.
    """
    scores = dict(tasks)
    if subtasks := [value for name, value in tasks.items() if name.startswith("bbh/")]:
        scores["bbh"] = combine(subtasks)
    for group, members in GROUPS.items():
        if all(member in scores for member in members):
            scores[group] = combine([scores[member] for member in members])
    return scores


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None


def proportion(correct: np.ndarray) -> Estimate:
    """With Wilson's interval, which stays sound for few items and for scores near 0 or 1."""
    share, pull = float(correct.mean()), _Z**2 / len(correct)
    centre = (share + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - radius, share), 0.0), min(max(centre + radius, share), 1.0))


def sample_mean(values: np.ndarray) -> Estimate:
    """With the normal interval, where there is more than one value."""
    mean = float(values.mean())
    if len(values) < 2 or not math.isfinite(mean):
        return Estimate(mean, None, None)
    radius = _Z * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, mean - radius, mean + radius)


def mean_of_estimates(parts: Sequence[Estimate]) -> Estimate:
    """For independent parts: their margins add in quadrature, on each side."""
    mean = fmean(part.value for part in parts)
    below = math.hypot(*(part.value - part.low for part in parts if part.low is not None))
    above = math.hypot(*(part.high - part.value for part in parts if part.high is not None))
    return Estimate(mean, mean - below / len(parts), mean + above / len(parts))
