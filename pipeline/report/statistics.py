"""95% intervals for a difference: over items by a paired bootstrap, and over seeds by Student's t."""

import math
import zlib
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from looped_common.intervals import Interval, percentiles, standard_errors, t_interval
from pipeline.evaluate import roll_up
from pipeline.report.measures import Measure

RESAMPLES = 2000
_FEWEST_ITEMS = 8
_BLOCK = 250  # resamples multiplied at once, which bounds the memory


def bootstrap(differences: Mapping[str, np.ndarray]) -> dict[str, list[Interval | None]]:
    """An interval for the mean of each column of each task's [items, columns], and for each group of tasks.

    Items are resampled within their task. Plain percentiles are too narrow for few items, so they are widened as
    Student's t widens a normal interval. Accuracies, in points, also get the variance of one more item on which the
    two models disagree: a few items may hold no such item, and no resample would then differ.
    """
    usable = {task: np.where(np.isfinite(values), values, np.nan) for task, values in differences.items()}
    means = roll_up({task: values.mean(0) for task, values in usable.items()})
    errors = roll_up({task: _resampled_errors(task, values) for task, values in usable.items()})
    counts = roll_up({task: len(values) for task, values in usable.items()}, sum)
    freedom = roll_up({task: len(values) - 1 for task, values in usable.items()}, sum)
    intervals: dict[str, list[Interval | None]] = {}
    for name, mean in means.items():
        t = standard_errors(freedom[name]) if freedom[name] >= _FEWEST_ITEMS - 1 else math.nan
        one_item = 0 if Measure(name).is_loss else Measure(name).scale / counts[name]
        below, above = t * np.hypot(percentiles(errors[name]) / standard_errors(), one_item)
        bounds = np.stack([mean - below, mean + above])
        intervals[name] = [Interval(*each.tolist()) if np.isfinite(each).all() else None for each in bounds.T]
    return intervals


def _resampled_errors(task: str, values: np.ndarray) -> np.ndarray:
    """Each resample's mean less the sample's, [resamples, columns], scaled to have the unbiased variance."""
    count = len(values)
    if count < 2:
        return np.full((RESAMPLES, values.shape[1]), np.nan)
    centred = (values - values.mean(0)) / math.sqrt(count * (count - 1))
    blocks = np.split(_resamples(task, count), RESAMPLES // _BLOCK)
    return np.concatenate([block.astype(np.float64) @ centred for block in blocks])


@lru_cache(maxsize=64)
def _resamples(task: str, count: int) -> np.ndarray:
    """How often each resample holds each item. Drawing is most of the work, so all comparisons share it."""
    random = _generator("resamples", task)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    return np.stack([draw.astype(np.uint8) for draw in draws])


def halves(task: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A task's items in two parts, the same for every arm. They are shuffled, as a split may be sorted."""
    order = _generator("halves", task).permutation(count)
    return order[: count // 2], order[count // 2 :]


def _generator(purpose: str, task: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(f"{purpose} {task}".encode()))


def seed_interval(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Interval | None:
    """For the difference of two arms' means, given each one's score by seed.

    A seed fixes the first weights and the order of the data, so equal seeds pair up. Otherwise it is Welch's.
    """
    if min(len(ours), len(theirs)) < 2 or not np.isfinite([*ours.values(), *theirs.values()]).all():
        return None
    if ours.keys() == theirs.keys():
        return t_interval(np.array([ours[seed] - theirs[seed] for seed in ours]))
    return t_interval(np.array(list(ours.values())), -np.array(list(theirs.values())))
