import shutil

import pytest
from pytest import approx
from safetensors.numpy import load_file, save_file

from looped_common.charts import Charts
from looped_common.errors import UserError
from pipeline.analyze import differences, open_analyses, overlay_figures
from tests.analyze.helpers import analysed, rows
from tests.convert.samples import byte_model, looped


@pytest.fixture
def base(data, tmp_path, no_pictures):
    return analysed(byte_model(layout="2x1"), data, tmp_path / "base", loops=8, sequences=6)


@pytest.fixture
def stronger(base, tmp_path):
    """`base` with every response 18.6% larger."""
    folder = shutil.copytree(base, tmp_path / "stronger")
    measurements = load_file(base / "measurements.safetensors")
    save_file(measurements | {"response": 1.186 * measurements["response"]}, folder / "measurements.safetensors")
    return folder


def test_the_same_sequences_are_resampled_together(base, stronger, tmp_path):
    result = looped("overlay", base, stronger, "--name", "base", "--name", "=H+LG", "--out", tmp_path / "out")
    assert "=H+LG against base, C: +18.6% over lags 1–6 [+18.6%, +18.6%]" in result.stdout
    row = rows(tmp_path / "out" / "differences.csv")[0]
    assert (row["name"], row["relative"], row["paired"]) == ("'=H+LG", approx(0.186), 1)


def test_pictures_hold_every_model_under_its_name(base, stronger, data, tmp_path):
    plain = analysed(byte_model(layout="3x1"), data, tmp_path / "plain", loops=1, sequences=1)
    figures = overlay_figures({"NonLoop": plain, "base": base, r"$\x$ arm": stronger})
    assert list(figures) == ["geometry", "interaction", "lags", "pairings"]

    def of_base(figure, key, **wanted):
        return [row[key] for row in figures[figure].numbers if ({"arm": "base"} | wanted).items() <= row.items()]

    assert of_base("lags", "value", measure="Interaction C") == approx([row["c"] for row in rows(base / "lags.csv")])
    losses = of_base("geometry", "value", measure="Loss on these sequences (nats)")
    assert losses == approx([row["val_loss"] for row in rows(base / "geometry.csv")])
    assert of_base("interaction", "c") == approx([row["c"] for row in rows(base / "interaction.csv")])
    assert r"C of $\x$ arm, as a change from that of base: +18.6% over lags 1–" in figures["lags"].notes[0]
    assert "A percentage is the change from the same cell of base." in figures["pairings"].notes
    assert "role-legend-gradient" in Charts(figures["interaction"]).svg
    assert all(r"$\x$ arm" in Charts(figure).svg for figure in figures.values())
    assert list(overlay_figures({"NonLoop": plain})) == ["geometry", "interaction"]


def test_models_are_compared_over_the_lags_that_all_have(base, data, tmp_path):
    short = analysed(byte_model(layout="2x2", seed=1), data, tmp_path / "short", loops=5, sequences=4)
    difference = differences(open_analyses({"base": base, "short": short}))[0]
    ours, theirs = (
        sum(row["c"] * row["pairs"] for row in table) / sum(row["pairs"] for row in table)
        for table in (rows(short / "lags.csv")[1:3], rows(base / "lags.csv")[1:3])
    )
    assert (difference.lags, difference.relative) == ([1, 2], approx(ours / theirs - 1))
    assert str(difference).endswith("over other loops, on other sequences")
    with pytest.raises(UserError, match=r"short.*no pair of blocks beyond K=2 has lag 6"):
        open_analyses({"base": base, "short": short}, range(1, 7))


def test_a_model_with_only_some_of_the_lags_is_not_compared(data, tmp_path, no_pictures):
    long = analysed(byte_model(layout="2x1"), data, tmp_path / "long", loops=4, sequences=2, lags=(0, 1, 2))
    short = analysed(byte_model(layout="2x1"), data, tmp_path / "short", loops=2, sequences=2)
    result = looped("overlay", long, short, "--out", tmp_path / "out")
    assert "short/analysis has no lag summary" in result.stderr
    assert not result.stdout


def test_bad_overlays_are_refused(base, tmp_path):
    for arguments, message in [
        ([base, tmp_path, "--out", tmp_path / "out"], "has no analysis.json"),
        ([base, "--out", base], "holds an analysis"),
        ([base, tmp_path, "--name", "one", "--out", tmp_path / "out"], "give 2 different names"),
    ]:
        with pytest.raises(UserError, match=message):
            looped("overlay", *arguments)
