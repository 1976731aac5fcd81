import numpy as np
import pytest

from looped_common.intervals import mean_of_estimates, proportion
from pipeline.evaluate import GROUPS, roll_up
from pipeline.evaluate.results import Metric

# Overall, Knowledge and Reasoning, as Zhuang et al. publish them.
PUBLISHED = [
    (37.87, 62.80, 28.52),
    (37.11, 52.11, 31.49),
    (35.60, 52.29, 29.34),
    (29.88, 32.28, 28.98),
    (37.15, 54.16, 30.77),
    (30.38, 32.73, 29.50),
    (37.24, 59.18, 29.01),
    (36.14, 53.86, 29.49),
    (36.59, 60.33, 27.68),
    (36.91, 59.24, 28.54),
    (38.46, 58.67, 30.88),
    (38.01, 61.72, 29.12),
]


def test_published_group_scores_give_the_published_overall_scores():
    overall, knowledge, reasoning = np.array(PUBLISHED).T
    tasks = dict.fromkeys(GROUPS["knowledge"], knowledge) | dict.fromkeys(GROUPS["reasoning"], reasoning)
    # All three are rounded to two decimals.
    np.testing.assert_allclose(roll_up(tasks)["overall"], overall, rtol=0, atol=0.01)


def test_a_group_with_a_task_missing_has_no_score():
    tasks = {"sciq": 0.9, "arc_easy": 0.6, "piqa": 0.6, "bbh/snarks": 0.5, "bbh/navigate": 0.2, "boolq": 1.0}
    assert roll_up(tasks) == pytest.approx(tasks | {"knowledge": 0.7, "bbh": 0.35})


# Newcombe (1998), "Two-sided confidence intervals for the single proportion".
@pytest.mark.parametrize(("right", "n", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_wilson_intervals(right, n, interval):
    estimate = proportion(np.arange(n) < right)
    assert (estimate.low, estimate.high) == pytest.approx(interval, abs=1e-4)


def test_a_group_interval_covers_the_truth_95_times_in_100():
    rng, tasks = np.random.default_rng(0), [(0.8, 100), (0.3, 500), (0.08, 150)]
    truth = np.mean([share for share, _ in tasks])
    estimates = [mean_of_estimates([proportion(rng.random(n) < share) for share, n in tasks]) for _ in range(500)]
    assert np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) == pytest.approx(0.95, abs=0.025)


def f1(truth, guess):
    return 2 * (truth & guess).sum() / (truth.sum() + guess.sum())


def bits_per_byte(rng):
    sizes = rng.integers(10, 500, 100)
    return 1.5, Metric.ratio(sizes * rng.normal(1.5, 0.3, 100), sizes)


def perplexity(rng):
    return np.exp(3), Metric.ratio(rng.normal(3, 2, 100), np.ones(100)).exponential()


def f1_score(rng):
    truth = rng.random(200) < 0.5
    guess = truth ^ (rng.random(200) < 0.2)
    return 0.8, Metric.jackknife(lambda kept: f1(truth[kept], guess[kept]), 200)


@pytest.mark.parametrize("draw", [bits_per_byte, perplexity, f1_score])
def test_intervals_of_what_is_no_plain_mean_cover_the_truth(draw):
    rng = np.random.default_rng(1)
    drawn = [draw(rng) for _ in range(500)]
    assert np.mean([m.estimate.low <= truth <= m.estimate.high for truth, m in drawn]) == pytest.approx(0.95, abs=0.025)
    assert [m.parts.mean() for _, m in drawn] == pytest.approx([m.estimate.value for _, m in drawn])
