"""The whole report, pictures included."""

import base64
import re
from xml.etree import ElementTree

import altair
import numpy as np
import pandas as pd
import pytest

from looped_common.charts import Charts
from pipeline.analyze import AnalysisRequest, analyze
from pipeline.evaluate import EvalRequest, evaluate
from pipeline.generate.latency import LatencyRequest, measure_latency
from pipeline.report.arms import read_arms
from pipeline.report.chapters import chapters
from pipeline.report.contents import leaves, sections
from pipeline.report.figures import Picture
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import StepwiseScore, read_scores, write_scores
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.study.report import write_report
from tests.report.simulated import (
    ODD_NAMES,
    Simulated,
    config_of,
    write_latency,
    write_study,
    write_training,
)
from tests.shards import EOS, make_data
from tests.tiny import tiny_model


def pictures(study):
    arms = read_arms(study)
    (chapter,) = chapters(study, arms)
    return {part.name: part for part in leaves(sections(study, chapter)) if isinstance(part, Picture)}


def texts(figure):
    return " ".join(ElementTree.fromstring(Charts(figure).svg).itertext())


def test_real_stages_outputs_make_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.analyze.run.draw", lambda analyses: {})
    monkeypatch.setattr("pipeline.evaluate.run.draw_curves", lambda *_: None)
    data, members, losses = make_data(tmp_path / "data"), [], []
    for index, name in enumerate(ODD_NAMES[2:4]):
        run = RunFolder(tmp_path / f"run{index}")
        write_training(run, Simulated(name, layout="1x2"), 42)
        tiny_model(index, layout="1x2").save(run.model, tokenizer=data / "tokenizer.json", eos_token=EOS)
        losses.append([score.value for score in evaluate(EvalRequest(model=run.model, data=data, out=run.evaluation))])
        analyze(AnalysisRequest(model=run.model, data=data, out=run.analysis, sequences=2))
        measure_latency(LatencyRequest(model=run.model, out=run.latency, prompt_tokens=2, new_tokens=2, repeats=1))
        members.append(Member(name, ODD_NAMES[2], 42, run))
    study = StudyFolder(tmp_path / "study", "real", members)

    page = write_report(study)
    assert page == study.report / "index.html"
    drawn = {"validation_loss", "validation_loss_differences", "flops", "latency_decode", "latency_prefill", "training"}
    drawn |= {f"diagnostics_{name}" for name in ("geometry", "interaction", "lags", "pairings")}
    for suffix in ("png", "pdf"):
        assert {path.stem for path in study.report.glob(f"*.{suffix}")} == drawn
    assert b"/Type3" not in (study.report / "validation_loss.pdf").read_bytes()
    later = StudyFolder(study.path, "real", [Member("first", None, 42, RunFolder(tmp_path / "none")), *members])
    found = pictures(later)
    figures = {name: picture.draw() for name, picture in found.items()}
    assert figures["flops"].legend[:2] == figures["diagnostics_geometry"].legend[:2]
    altair.LayerChart.from_dict((charts := Charts(figures["flops"])).panels[0] | charts.shared)  # which validates it
    assert not [path for path in study.report.iterdir() if str(tmp_path).encode() in path.read_bytes()]
    assert not (study.report / "problems.csv").exists()
    rows = pd.read_csv(study.report / "all_differences.csv")[["difference", "items_low", "items_high"]].to_numpy()
    assert rows[:, 0] == pytest.approx(np.subtract(losses[1], losses[0]), abs=1e-6)
    assert (rows[:, 1] < rows[:, 0]).all() and (rows[:, 0] < rows[:, 2]).all()
    text = page.read_text(encoding="utf-8")
    assert not re.findall(r'(?:href|src)="(?!data:|#)', re.sub("<script>.*?</script>", "", text, flags=re.DOTALL))
    links = dict(re.findall(r'download="([^"]*)" href="data:[^,]*,([^"]*)"', text))
    assert set(links) == {
        path.name for path in study.report.iterdir() if path.suffix in (".pdf", ".csv", ".md", ".tex")
    }
    assert all(base64.b64decode(content) == (study.report / name).read_bytes() for name, content in links.items())


def test_curves_put_each_score_at_its_depth_flops_and_latency(tmp_path):
    arm = Simulated("arm", layout="1+2x2+1", losses={(42, loops): [10.0 - loops] * 30 for loops in range(1, 7)})
    study = write_study(tmp_path, [arm])
    write_latency(study.members[0].run, config_of(arm, 42).model.shape)
    depths = np.arange(4, 15, 2)
    block = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 32 * 16  # attention's maps, the MLP, and causal attention
    costs = {"validation_loss": depths, "flops": 2 * (depths * block + 32 * 97), "latency_decode": 1 + depths / 2}
    found = pictures(study)
    for name, cost in costs.items():
        marks = found[name].draw().panels[0].marks
        points = np.array([[mark.place["x"], mark.place["y"]] for mark in marks if mark.kind == "point"])
        assert points == pytest.approx(np.stack([cost, range(9, 3, -1)], 1))
        assert [mark.place["x"] for mark in marks if mark.kind == "area"] == pytest.approx([cost[1]])


def test_figures_say_what_cannot_be_compared(tmp_path):
    arms = [Simulated("a"), Simulated("b", "a"), Simulated("odd", "a", data="other")]
    study = write_study(tmp_path, arms)
    for member, device in zip(study.members, ("one CPU", "one CPU", "another CPU"), strict=True):
        write_latency(member.run, config_of(arms[0], 42).model.shape, device)
    found = pictures(study)
    for name in ("validation_loss", "training"):
        assert re.search("odd †.*† Not comparable|† Not comparable.*odd †", texts(found[name].draw()))
    assert "Could not be compared: odd." in texts(found["validation_loss_differences"].draw())
    first, second = (texts(found[f"latency_decode_{number}"].draw()) for number in (1, 2))
    assert "one CPU" in first and "odd" not in first
    assert "another CPU" in second and "odd" in second


def test_a_name_that_means_something_to_vega_is_only_a_name(tmp_path):
    study = write_study(tmp_path, [Simulated("a"), Simulated("if", "a"), Simulated("constructor", "a")])
    assert {"if", "constructor"} <= set(texts(pictures(study)["validation_loss_differences"].draw()).split())


def test_heat_maps_hold_each_difficulty_at_each_depth(tmp_path):
    study = write_study(tmp_path, [Simulated("arm", tasks=("proofwriter", "clutrr"), sequences=0)])
    items, found = pd.read_parquet(study.members[0].run.evaluation / "items.parquet"), pictures(study)
    for task in ("proofwriter", "clutrr"):
        expected = 100 * items[items.task == task].pivot_table("score", "difficulty", "loops")
        figure, counts = found[f"{task}_by_difficulty"].draw(), items[(items.task == task) & (items.loops == 1)]
        drawn = pd.DataFrame(figure.numbers).pivot_table("value", "difficulty", "loops")
        assert drawn.to_numpy() == pytest.approx(expected.to_numpy())
        names = [f"{level} (n = {n})" for level, n in counts.groupby("difficulty").size().items()]
        assert list(figure.panels[0].y.ticks.values()) == names
        assert {mark.place["value"] for mark in figure.panels[0].marks if mark.kind == "cell"} == {None}, "too few"


def test_scores_and_differences_are_the_reports_tables(tmp_path, report):
    made = report(study := write_study(tmp_path, [Simulated("a", seeds=(1, 2)), Simulated("b", "a", seeds=(1, 2))]))
    for name, frame in {"all_scores": study.scores(), "all_differences": study.differences()}.items():
        stored = pd.read_csv(made.folder / f"{name}.csv")
        assert list(stored) == list(frame)
        numbers = frame.select_dtypes("number")
        assert numbers.to_numpy() == pytest.approx(stored[list(numbers)].to_numpy())
    means = study.scores().groupby(["arm", "loops"]).value.mean()
    assert list(study.differences().difference) == pytest.approx(list(means["b"] - means["a"]))
    assert [row["value"] for row in pictures(study)["validation_loss"].draw().numbers] == pytest.approx(list(means))


def test_budgets_and_exits_are_set_against_flops_and_cache(tmp_path, report):
    losses = {(42, loops): [4.0 - loops / 10] * 30 for loops in range(1, 7)}
    study = write_study(tmp_path, [Simulated("arm", losses=losses)])
    deepest, folder = read_scores(study.members[0].evaluation)[-1], study.members[0].evaluation
    rest = {"flops_per_token": 0, "plain_at_loops": None, "plain_at_flops": None}

    def saving(name, value, **how):
        write_scores(folder, [StepwiseScore(**vars(deepest) | {"value": value}, **how, **rest)], name)

    saving("kv_budgets.csv", 3.45, kv_budget=1, threshold=None, mean_loops=6, cached_depth=2)
    saving("kl_exits.csv", 3.42, kv_budget=None, threshold=0.1, mean_loops=2.5, cached_depth=12)
    made, block, head = report(study), 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 32 * 16, 32 * 97
    by_cache = made.rows("validation_loss_cheapest", cheapest_in="cache")
    assert [(row["setting"], row["cache_bytes"]) for row in by_cache] == [("cache budget 1", 128), ("plain", 768)]
    early = made.row("validation_loss_cheapest", setting="early exit at 0.1")
    assert early["flops_per_token"] == 2 * 2.5 * (2 * block + head)
    assert {"early exit", "cache budget 1"} <= {style.label for style in pictures(study)["savings"].draw().legend}
