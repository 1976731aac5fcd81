import itertools

import numpy as np
import pytest

from pipeline.report import fits
from tests.report.simulated import Simulated, write_study
from tests.tiny import WIDTHS

TRUTH = {"A": 25, "alpha": 0.2, "B": 900, "beta": 0.37, "E": 1.57, "phi": 0.46}
LOOPS = np.arange(1, 13)


def law(once, recurrent, loops, tokens):
    return 1.57 + 25 * (once + loops**0.46 * recurrent) ** -0.2 + 900 * tokens**-0.37


def simulated(sizes=(1e7, 3e7, 1e8, 3e8), loops=(1, 2, 4, 8), tokens=(3e8, 1e9, 3e9, 1e10), noise=1e-3):
    size, loops, tokens = np.array(list(itertools.product(sizes, loops, tokens))).T
    loss = law(size / 2, size / 2, loops, tokens) * np.exp(noise * np.random.default_rng(0).normal(size=len(size)))
    return fits.Runs(size / 2, size / 2, loops, tokens, loss)


def test_a_known_scaling_law_is_recovered():
    assert fits.fit_scaling_law(simulated(noise=0), resamples=10).best == pytest.approx(TRUTH, rel=1e-4)
    noisy = fits.fit_scaling_law(simulated()).estimates
    assert {name: each.value for name, each in noisy.items()} == pytest.approx(TRUTH, rel=0.05)
    assert sum(each.low < TRUTH[name] < each.high for name, each in noisy.items()) >= 5


@pytest.mark.parametrize(
    ("grid", "unpinned"),
    [({"tokens": (1e9,)}, {"B", "beta", "E"}), ({"loops": (4,)}, {"A", "phi"}), ({"noise": 0.1}, set(TRUTH))],
)
def test_what_the_grid_cannot_pin_down_is_not_given(grid, unpinned):
    estimates = fits.fit_scaling_law(simulated(**grid), resamples=20).estimates
    assert {name for name, each in estimates.items() if each is None} == unpinned


def test_the_fit_of_144_published_runs(real_data):
    """Qirun Li's looped-scaling results. The expected values are L-BFGS-B's, as the best of 500 starts."""
    table = np.genfromtxt(real_data / "scaling/runs.csv", delimiter=",", names=True)
    found = fits.fit_scaling_law(fits.Runs(*(table[key] for key in ("n_once", "n_rec", "loops", "tokens", "loss"))), 60)
    expected = {"A": 8.054, "alpha": 0.0889, "B": 646.8, "beta": 0.336, "E": 0.982, "phi": 0.270}
    assert found.best == pytest.approx(expected, rel=1e-3)
    assert found.estimates["phi"][1:] == pytest.approx((0.1, 0.35), abs=0.04)


def test_the_fit_of_a_published_saturation_curve():
    """From the same source: a 2+4x8+2 trained on loop counts from 1 to 8."""
    loops = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32])
    loss = [3.57286, 3.51896, 3.50825, 3.50491, 3.50410, 3.50395, 3.50389, 3.50385, 3.50383, 3.50386, 3.50386, 3.50385]
    fit = fits.fit_saturation(loops, np.array([loss]))
    assert fit.shape == "saturates" and fit.limit.value == pytest.approx(3.50395, abs=1e-5)
    assert (fit.size.value, fit.rate.value) == pytest.approx((0.3077, 1.497), rel=5e-4)


def sequences(curve):
    random = np.random.default_rng(0)
    return curve + random.normal(0, 0.3, (400, 1)) + random.normal(0, 0.02, (400, len(LOOPS)))


def test_a_known_saturation_is_recovered():
    fit = fits.fit_saturation(LOOPS, sequences(3 + 0.8 * np.exp(-0.6 * LOOPS)))
    for estimate, truth in ((fit.limit, 3), (fit.size, 0.8), (fit.rate, 0.6)):
        assert estimate.low < truth < estimate.high < 1.05 * estimate.low


@pytest.mark.parametrize(
    ("curve", "shape", "has_limit"),
    [
        (3 + 0.02 * (LOOPS - 4) ** 2, "rises again", False),
        (3 + 0.01 * LOOPS, "does not fall", False),
        (3 - 0.02 * LOOPS, "still falling", False),
        (np.maximum(1.6 * np.exp(-0.1 * LOOPS) - 0.5, 0), "still falling", False),  # its fit ends below zero
        (3 + np.exp(-0.15 * LOOPS) + 0.05 * (LOOPS == 12), "rises again", False),
        (3.0 + (LOOPS < 6), "irregular", False),
        (np.where(LOOPS < 9, 3, np.inf), "irregular", False),
        (3.0 + (LOOPS < 2), "saturates", True),  # at once, so at any high rate
    ],
)
def test_a_curve_that_gives_no_rate(curve, shape, has_limit):
    fit = fits.fit_saturation(LOOPS, sequences(curve))
    assert (fit.shape, fit.limit is not None, fit.size, fit.rate) == (shape, has_limit, None, None)


def test_the_report_fits_a_grid_of_arms(tmp_path, report):
    arms = []
    for mlp, loops, steps in itertools.product((48, 400, 3000), (1, 2, 6), (1, 3, 9)):
        layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * mlp + 2 * 32 + 2 * 8  # attention, the MLP and four norms
        loss = law(2 * layer + 32, 3 * layer, loops, steps * 1280 * 2**20)
        same = {"steps": steps, "seq_len": 2**20, "loops": (loops,), "losses": {(42, loops): [loss] * 30}}
        settings = {"model": WIDTHS | {"intermediate_size": mlp}}
        arms.append(Simulated(f"arm{len(arms)}", layout=f"1+3x{loops}+1", settings=settings, **same))
    unlike = {"model": WIDTHS, "train.backprop_loops": 1}  # which is no run of that law
    arms.append(Simulated("truncated", layout="1+3x6+1", steps=3, seq_len=2**20, loops=(6,), settings=unlike))
    made = report(write_study(tmp_path, arms))
    assert "Fitted to 27 runs" in made.page
    assert {row["parameter"]: row["value"] for row in made.rows("scaling_law_1")} == pytest.approx(TRUTH, rel=1e-3)
    assert not (made.folder / "winners.csv").exists(), "arms without baselines do not compete"


def test_the_report_says_of_each_arm_whether_it_saturates(tmp_path, report):
    losses = {(42, loops): [3 + np.exp(-0.7 * loops)] * 30 for loops in LOOPS}
    made = report(write_study(tmp_path, [Simulated("a", layout="1x4", losses=losses), Simulated("b", layout="1x4")]))
    first, second = made.rows("saturation")
    assert (first["shape"], first["rate"]) == ("saturates", pytest.approx(0.7, abs=1e-4))
    assert (second["shape"], second["lowest_at"], second["limit"]) == ("rises again", 4, None)
