import numpy as np
import pytest
from scipy import stats

from pipeline.evaluate import TASKS
from pipeline.report.comparisons import bootstrap, seed_interval

TRIALS = 1000  # a true rate of 95% is then seen within ±2.1 points, at three standard errors


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def simulated_items(random, count, gained, lost):
    """Differences of two models' points on the same items, with one column for each trial."""
    return random.choice([100.0, -100.0, 0.0], (count, TRIALS), p=[gained, lost, 1 - gained - lost])


@pytest.mark.parametrize(("count", "gained", "lost"), [(500, 0.10, 0.06), (100, 0.15, 0.15), (40, 0.3, 0.1)])
def test_a_task_interval_covers_a_known_difference_at_its_stated_rate(count, gained, lost):
    intervals = bootstrap({"sciq": simulated_items(np.random.default_rng(0), count, gained, lost)})["sciq"]
    assert coverage(intervals, 100 * (gained - lost)) == pytest.approx(0.95, abs=0.021)


def test_group_intervals_cover_with_every_task_weighing_the_same():
    sizes = (16, 120, 40)
    random, names = np.random.default_rng(1), [*TASKS[:-1], "bbh/a", "bbh/b"]
    gains = dict(zip(names, np.linspace(0.05, 0.3, 12), strict=True))
    intervals = bootstrap(
        {name: simulated_items(random, sizes[at % len(sizes)], gains[name], 0.1) for at, name in enumerate(names)}
    )
    true = [100 * (gains[name] - 0.1) for name in names]
    knowledge, reasoning = sum(true[:3]) / 3, (sum(true[3:10]) + sum(true[10:]) / 2) / 8
    truths = {"knowledge": knowledge, "reasoning": reasoning, "overall": (3 * knowledge + 8 * reasoning) / 11}
    for group, truth in truths.items():
        assert coverage(intervals[group], truth) == pytest.approx(0.95, abs=0.021), group


@pytest.mark.parametrize("count", [8, 64])
def test_loss_intervals_cover_even_for_few_sequences(count):
    differences = np.random.default_rng(2).normal(-0.02, 0.05, (count, TRIALS))
    assert coverage(bootstrap({"validation": differences})["validation"], -0.02) == pytest.approx(0.95, abs=0.021)


def test_it_agrees_with_scipys_bootstrap_on_skewed_values():
    values = np.random.default_rng(3).exponential(size=400)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert bootstrap({"validation": values[:, None]})["validation"][0] == pytest.approx(expected, abs=0.008)


def test_a_task_of_sixteen_items_is_not_overconfident():
    """The models often agree on all sixteen, and plain percentiles then cover only four times in five."""
    intervals = bootstrap({"sciq": simulated_items(np.random.default_rng(4), 16, 0.05, 0.1)})["sciq"]
    assert coverage(intervals, -5) > 0.94


def test_too_few_items_or_a_loss_that_is_not_finite_give_no_interval():
    values = np.ones((20, 3))
    values[4, 1], values[5, 2] = np.inf, np.nan
    assert bootstrap({"validation": values, "sciq": np.ones((3, 1)), "piqa": np.ones((1, 1))}) == {
        "validation": [(1, 1), None, None],
        "sciq": [None],
        "piqa": [None],
    }


def test_seeds_pair_by_their_number_and_otherwise_get_welchs_interval():
    ours, theirs = [3.1, 3.4, 3.2], [3.0, 3.35, 3.05]
    paired = seed_interval(dict(enumerate(ours)), dict(reversed(list(enumerate(theirs)))))
    assert paired == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    unpaired = seed_interval(dict(enumerate(ours)), dict(enumerate(theirs[:2])))
    assert unpaired == pytest.approx(stats.ttest_ind(ours, theirs[:2], equal_var=False).confidence_interval())
    assert seed_interval(dict(enumerate(ours)), {0: 3.0}) is None
