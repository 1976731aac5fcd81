"""Differences between arms. Each gets a 95% interval over items, by a paired bootstrap, and another over seeds."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from looped_common.intervals import CONFIDENCE, Interval, percentiles, standard_errors, t_interval
from pipeline.evaluate import roll_up
from pipeline.report.arms import Arm
from pipeline.report.measures import LOSS, Measure
from pipeline.report.runs import Evaluation, mismatch

ONE_SEED = " (one seed)"
RESAMPLES = 2000
_FEWEST_ITEMS = 8
_BLOCK = 250  # resamples multiplied at once, which bounds the memory


def bootstrap(
    differences: Mapping[str, np.ndarray], like: Evaluation | None = None
) -> dict[str, list[Interval | None]]:
    """An interval for the mean of each column of each task's [items, columns], and for each group of tasks.

    Items are resampled within their task. Plain percentiles are too narrow for few items, so they are widened as
    Student's t widens a normal interval. Accuracies, in points, also get the variance of one more item on which the
    two models disagree: a few items may hold no such item, and no resample would then differ.

    `like` gives the units and the groups. Without it, all but the validation loss are accuracies.
    """
    found = resample(differences, like)
    is_share = {
        name: like.measure(name).is_share if like and name in like.scores else name != LOSS.task for name in found
    }
    return {name: each.intervals(is_share[name]) for name, each in found.items()}


class Resampled(NamedTuple):
    """A mean for each column, and its error in each resample. All arms get the same resamples, so these subtract."""

    mean: np.ndarray
    errors: np.ndarray  # [resamples, columns]
    count: int  # type: ignore[assignment]
    freedom: int

    def minus(self, other: "Resampled", ours: Sequence[int], theirs: Sequence[int]) -> "Resampled":
        errors = self.errors[:, ours] - other.errors[:, theirs]
        return self._replace(mean=self.mean[[*ours]] - other.mean[[*theirs]], errors=errors)

    def intervals(self, is_share: bool) -> list[Interval | None]:
        t = standard_errors(self.freedom) if self.freedom >= _FEWEST_ITEMS - 1 else math.nan
        one_item = 100 / self.count if is_share else 0
        below, above = t * np.hypot(percentiles(self.errors) / standard_errors(), one_item)
        bounds = np.stack([self.mean - below, self.mean + above])
        return [Interval(*each.tolist()) if np.isfinite(each).all() else None for each in bounds.T]


def resample(by_task: Mapping[str, np.ndarray], like: Evaluation | None = None) -> dict[str, Resampled]:
    usable = {task: np.where(np.isfinite(values), values, np.nan) for task, values in by_task.items()}
    groups = like.groups if like else None
    means = roll_up({task: values.mean(0) for task, values in usable.items()}, groups=groups)
    errors = roll_up({task: _resampled_errors(task, values) for task, values in usable.items()}, groups=groups)
    counts = roll_up({task: len(values) for task, values in usable.items()}, sum, groups)
    freedom = roll_up({task: len(values) - 1 for task, values in usable.items()}, sum, groups)
    return {name: Resampled(mean, errors[name], counts[name], freedom[name]) for name, mean in means.items()}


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


def seed_interval(
    ours: Mapping[int, float], theirs: Mapping[int, float], confidence: float = CONFIDENCE
) -> Interval | None:
    """An interval for the difference of two arms' means, given each arm's score by seed.

    A seed fixes the first weights and the data order, so equal seeds pair up. Otherwise the interval is Welch's.
    """
    if min(len(ours), len(theirs)) < 2 or not np.isfinite([*ours.values(), *theirs.values()]).all():
        return None
    if ours.keys() == theirs.keys():
        return t_interval(np.array([ours[seed] - theirs[seed] for seed in ours]), confidence=confidence)
    return t_interval(np.array(list(ours.values())), -np.array(list(theirs.values())), confidence=confidence)


@dataclass(frozen=True)
class Difference:
    measure: Measure
    ours: dict[int, float]  # each side's score by seed
    theirs: dict[int, float]
    over_items: Interval | None
    items: int
    confidence: float = CONFIDENCE
    sides: frozenset[tuple[str, int]] = frozenset()  # each arm's name and loop count
    among: int = 1  # the comparisons that its verdict is corrected for. Its own intervals stay as they are

    @cached_property
    def value(self) -> float:
        return float(np.mean(list(self.ours.values())) - np.mean(list(self.theirs.values())))

    @cached_property
    def over_seeds(self) -> Interval | None:
        return seed_interval(self.ours, self.theirs, self.confidence)

    @property
    def by_seed(self) -> list[float]:
        """The difference for each seed that both sides have."""
        return [self.ours[seed] - self.theirs[seed] for seed in self.ours if seed in self.theirs]

    def corrected(self, count: int) -> "Difference":
        """This difference as one of `count`, whose intervals are all to hold at once (Bonferroni).

        The resamples are too few for such tails, so the interval over items is stretched as Student's would be.
        """
        confidence, over_items = 1 - (1 - self.confidence) / count, None
        if self.over_items:
            stretch = standard_errors(self.items - 1, confidence) / standard_errors(self.items - 1, self.confidence)
            over_items = Interval(*(self.value + stretch * (end - self.value) for end in self.over_items))
        return replace(self, over_items=over_items, confidence=confidence, among=1)

    @cached_property
    def judged(self) -> "Difference":
        """With the intervals on which its verdict rests."""
        return self if self.among == 1 else self.corrected(self.among)

    @property
    def outcome(self) -> int:
        """1 for better and -1 for worse, if no interval contains zero. Otherwise 0."""
        over_items, over_seeds = self.judged.over_items, self.judged.over_seeds
        if over_items is None or (over_seeds and over_seeds.sign != over_items.sign):
            return 0
        return over_items.sign * self.measure.direction

    @property
    def verdict(self) -> str:
        if not math.isfinite(self.value):
            return "not finite"
        if self.judged.over_items is None:
            return "no interval"
        if not self.outcome:
            return "within seed noise" if self.judged.over_items.sign else "within noise"
        return ("better" if self.outcome > 0 else "worse") + ("" if self.over_seeds else ONE_SEED)


@dataclass(frozen=True)
class Comparison:
    """One arm and its baseline on one measure, at equal executed depth unless the baseline is a control."""

    arm: Arm
    baseline: Arm | None  # None if the study has no arm of that name
    measure: Measure
    differences: dict[int, Difference]  # by the arm's loop count
    refusal: str = ""  # why there are no differences

    @property
    def landmarks(self) -> dict[str, int]:
        return self.arm.landmarks(self.differences) if self.differences else {}

    @property
    def budget(self) -> str:
        """How the arm's training differs from its baseline's in tokens or FLOPs, if it does."""
        return self.arm.budget_against(self.baseline) if self.baseline and self.differences else ""

    def at(self, landmark: str) -> Difference | None:
        return self.differences.get(self.landmarks.get(landmark, 0))


def compare(arms: Sequence[Arm], measures: Sequence[Measure]) -> dict[Measure, list[Comparison]]:
    """Compare every arm that names a baseline on every measure. A refused comparison holds only its reason."""
    by_name = {arm.name: arm for arm in arms}
    comparisons: dict[Measure, list[Comparison]] = {measure: [] for measure in measures}
    for arm in arms:
        if arm.baseline is not None:
            for comparison in _compare(arm, by_name.get(arm.baseline), measures):
                comparisons[comparison.measure].append(comparison)
    return comparisons


def arms_in(comparisons: Sequence[Comparison]) -> list[Arm]:
    """The arms on both sides of the comparisons that were made."""
    return list(
        dict.fromkeys(arm for each in comparisons if each.differences for arm in (each.arm, each.baseline) if arm)
    )


def footing(comparisons: Iterable[Comparison]) -> str:
    """What the arms are set against, worded to follow "each arm minus"."""
    kinds = {each.baseline.is_control for each in comparisons if each.baseline and each.differences}
    words = {False: "its baseline at equal executed depth", True: "its control, which does not loop"}
    return ", or ".join(words[kind] for kind in sorted(kinds or {False}))


def _compare(arm: Arm, baseline: Arm | None, measures: Sequence[Measure]) -> Iterator[Comparison]:
    refusals = {measure: why_not_compared(arm, baseline, measure) for measure in measures}
    yield from (Comparison(arm, baseline, measure, {}, refusal) for measure, refusal in refusals.items() if refusal)
    if baseline is None or all(refusals.values()):
        return
    pairs = meetings(arm, baseline)
    for measure, found in differences(arm, baseline, pairs, [each for each in measures if not refusals[each]]).items():
        yield Comparison(arm, baseline, measure, {loops: each for (loops, _), each in zip(pairs, found, strict=True)})


def meetings(arm: Arm, other: Arm) -> list[tuple[int, int]]:
    """The two arms' loop counts at each executed depth that both have. A control meets every loop count."""
    if other.is_control:
        return [(loops, other.loops[0]) for loops in arm.loops]
    _, ours, theirs = np.intersect1d(arm.depths, other.depths, return_indices=True)
    return [(arm.loops[mine], other.loops[its]) for mine, its in zip(ours, theirs, strict=True)]


def differences(
    arm: Arm, other: Arm, pairs: Sequence[tuple[int, int]], measures: Sequence[Measure]
) -> dict[Measure, list[Difference]]:
    """A difference for each pair of the two arms' loop counts. The arms must have been measured alike."""
    mine = arm.items([arm.loops.index(loops) for loops, _ in pairs])
    others = other.items([other.loops.index(loops) for _, loops in pairs])
    needed = {sample.task for measure in measures for sample in arm.evaluation.bases[measure.task]}
    with np.errstate(invalid="ignore"):  # both losses may be infinite
        paired = {task: mine[task] - others[task] for task in mine if task in needed and task in others}
    intervals = bootstrap(paired, arm.evaluation)
    return {each: with_intervals(arm, other, pairs, each, intervals.get(each.task)) for each in measures}


def with_intervals(
    arm: Arm, other: Arm, pairs: Sequence[tuple[int, int]], measure: Measure, over_items: list[Interval | None] | None
) -> list[Difference]:
    count, found = arm.evaluation.scores[measure.task][0].n, []
    for (ours, theirs), interval in zip(pairs, over_items or [None] * len(pairs), strict=True):
        scores, sides = (
            (arm.by_seed(measure, ours), other.by_seed(measure, theirs)),
            {(arm.name, ours), (other.name, theirs)},
        )
        found.append(Difference(measure, *scores, interval, count, sides=frozenset(sides)))
    return found


def why_not_compared(arm: Arm, baseline: Arm | None, measure: Measure) -> str:
    if not arm.has(measure):
        return "it has no score"
    if baseline is None:
        return "its baseline is not in the study"
    if not baseline.has(measure):
        return "its baseline has no score"
    if how := mismatch(arm.evaluation.bases[measure.task], baseline.evaluation.bases[measure.task]):
        return f"measured with {how}"
    if not (baseline.is_control or set(arm.depths) & set(baseline.depths)):
        return "they were evaluated at no common executed depth"
    return ""


@dataclass(frozen=True)
class Best:
    loops: int
    value: float  # on the half of the items that was not used to choose
    gain: Difference | None  # over K, on that same half


def best_loops(arm: Arm, measure: Measure) -> Best | None:
    """The best loop count, or None without a choice. To avoid bias, half the items pick it and the rest score it."""
    items, tasks = arm.items(), sorted(sample.task for sample in arm.evaluation.bases[measure.task])
    if len(arm.loops) < 2 or any(len(items.get(task, ())) < 2 for task in tasks):
        return None
    parts = {task: halves(task, len(items[task])) for task in tasks}

    def means(values: dict[str, np.ndarray], half: int) -> np.ndarray:
        found = {task: values[task][parts[task][half]].mean(0, dtype=np.float64) for task in tasks}
        found = roll_up(found, groups=arm.evaluation.groups)
        return np.where(np.isfinite(found[measure.task]), found[measure.task], np.nan)

    merit = measure.direction * means(items, 0)
    if np.isnan(merit).all():
        return None
    best = int(np.nanargmax(merit))  # a tie goes to the fewest loops
    by_seed = {seed: means(evaluation.items, 1) for seed, evaluation in arm.evaluations.items()}
    gain = None
    if arm.layout.loops in arm.loops and best != (horizon := arm.loops.index(arm.layout.loops)):
        gains = {task: (items[task][:, [best]] - items[task][:, [horizon]])[parts[task][1]] for task in tasks}
        (interval,) = bootstrap(gains, arm.evaluation)[measure.task]
        ours, theirs = ({seed: float(row[at]) for seed, row in by_seed.items()} for at in (best, horizon))
        gain = Difference(measure, ours, theirs, interval, sum(map(len, gains.values())))
    return Best(arm.loops[best], float(means(items, 1)[best]), gain)
