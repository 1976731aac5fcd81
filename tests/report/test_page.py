"""The whole report, pictures included."""

import base64
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from pipeline.analyze import AnalysisRequest, analyze
from pipeline.evaluate import EvalRequest, evaluate
from pipeline.generate.latency import LatencyRequest, measure_latency
from pipeline.report.arms import read_arms
from pipeline.report.contents import chapters, leaves
from pipeline.report.figures import Picture
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import read_scores, write_scores
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.study.report import write_report
from tests.browser import open_tab
from tests.report.simulated import (
    ALL_TASKS,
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
    return {part.name: part for part in leaves(chapter.sections) if isinstance(part, Picture)}


def texts(figure):
    return " ".join(text.get_text().replace("\n", " ") for text in figure.findobj(Text))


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
    colours = [
        [line.get_color() for line in found[name].draw().axes[0].lines[:2]]
        for name in ("flops", "diagnostics_geometry")
    ]
    assert colours[0] == colours[1]
    assert not (study.report / "problems.csv").exists()
    rows = pd.read_csv(study.report / "all_differences.csv")[["difference", "items_low", "items_high"]].to_numpy()
    assert rows[:, 0] == pytest.approx(np.subtract(losses[1], losses[0]), abs=1e-6)
    assert (rows[:, 1] < rows[:, 0]).all() and (rows[:, 0] < rows[:, 2]).all()
    text = page.read_text(encoding="utf-8")
    assert not re.findall(r'(?:href|src)="(?!data:|#)', text)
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
    costs = {"validation_loss": depths, "flops": 2 * (depths * block + 32 * 97) / 1e6, "latency_decode": 1 + depths / 2}
    found = pictures(study)
    for name, cost in costs.items():
        panel = found[name].draw().axes[0]
        assert panel.lines[0].get_xydata() == pytest.approx(np.stack([cost, range(9, 3, -1)], 1))
        (shading,) = panel.patches
        assert shading.get_x() == pytest.approx(cost[1])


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


def test_heat_maps_hold_each_difficulty_at_each_depth(tmp_path):
    study = write_study(tmp_path, [Simulated("arm", tasks=("proofwriter", "clutrr"), sequences=0)])
    items, found = pd.read_parquet(study.members[0].run.evaluation / "items.parquet"), pictures(study)
    for task in ("proofwriter", "clutrr"):
        expected = 100 * items[items.task == task].pivot_table("score", "difficulty", "loops")
        panel = found[f"{task}_by_difficulty"].draw().axes[0]
        assert np.asarray(panel.collections[0].get_array()) == pytest.approx(expected.to_numpy())
        assert [int(tick.get_text()) for tick in panel.get_yticklabels()] == list(expected.index)


@pytest.mark.slow
def test_chromium_opens_the_page_alone_with_no_errors_or_requests(tmp_path):
    arms = [Simulated(name, ODD_NAMES[0], tasks=ALL_TASKS, seeds=(1, 2)) for name in ODD_NAMES]
    study = write_study(tmp_path, arms, name=ODD_NAMES[0])
    study.members.append(Member("late", ODD_NAMES[0], 1, RunFolder(tmp_path / "late"), "<img src=x>"))
    alone = write_report(study).rename(tmp_path / "alone.html")
    with open_tab(alone.as_uri()) as tab:
        widths = tab.page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(list(study.report.glob("*.png"))) > 10 and all(widths)
        assert tab.page.inner_text("h1") == ODD_NAMES[0]
        assert "<img src=x>" in tab.page.inner_text("#table-problems")
        assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert tab.errors == []
        assert [url for url in tab.requests if not url.startswith("data:")] == [alone.as_uri()]


def test_the_page_alone_fits_a_phone_gives_its_files_and_owns_up(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    arms = [Simulated("base", tasks=("piqa",)), Simulated("循环", "base", tasks=("piqa",), edge=0.3)]
    study = write_study(tmp_path, arms)
    for member in study.members:
        scores = read_scores(member.run.evaluation)
        write_scores(
            member.run.evaluation, [replace(each, truncated=13) if each.task == "piqa" else each for each in scores]
        )
    alone = write_report(study).rename(tmp_path / "alone.html")
    with open_tab(alone.as_uri(), width=390, height=844) as tab:
        page = tab.page
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert min(page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")) > 0.4
        winner = page.locator(".answer strong").first
        assert winner.inner_text() == arms[1].name and winner.bounding_box()["y"] < 844
        for said in ("40 items\n13 truncated", "13 of 40 task items were truncated", "No font here has '循环'"):
            assert said in page.inner_text("body")
        for kind in ("CSV", "PDF"):
            with page.expect_download() as download:
                page.get_by_role("link", name=kind, exact=True).first.click()
            assert download.value.path().read_bytes() == (study.report / download.value.suggested_filename).read_bytes()
