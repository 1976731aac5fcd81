"""The page as a reader uses it: copied alone to another folder, with real clicks and taps."""

import io
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import read_scores, write_scores
from pipeline.runtime.study_folder import Member
from pipeline.study.report import write_report
from tests.browser import open_tab
from tests.report.simulated import ODD_NAMES, Simulated, write_study

NAMES = (*ODD_NAMES, "循环</script>")
PHONE = {"width": 390, "height": 844, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, tasks = tmp_path_factory.mktemp("page"), ("piqa", "proofwriter")
    arms = [Simulated(name, NAMES[0], tasks=tasks, seeds=(1, 2, 3), edge=at / 5) for at, name in enumerate(NAMES)]
    study = write_study(root, arms, name=NAMES[0])
    for member in study.members:
        scores = read_scores(member.evaluation)
        write_scores(member.evaluation, [replace(s, truncated=13) if s.task == "piqa" else s for s in scores])
    study.members.append(Member("late", NAMES[0], 1, RunFolder(root / "late"), "<img src=x>"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("looped_common.charts._has_font", lambda _: False)
        return study, write_report(study).rename(tmp_path_factory.mktemp("elsewhere") / "alone.html").as_uri()


def drawn(tab):
    tab.page.wait_for_selector("body[data-drawn]", timeout=120_000)
    return tab.page


def numbers(text):
    return [float(each.replace("−", "-")) for each in re.findall(r"[+−]?\d+\.\d+", text)]


def seed_losses(study, arm, loops):
    runs = [member.evaluation for member in study.members if member.arm == arm]
    return np.array([pd.read_parquet(run / "validation.parquet").query(f"loops == {loops}").loss for run in runs])


def centre_of_mark(page, arm, loops):
    mark = page.locator("#figure-validation_loss .panel").first.locator(".mark-symbol path").nth(6 * arm + loops - 1)
    mark.evaluate("mark => mark.scrollIntoView({block: 'center'})")
    page.wait_for_timeout(200)
    box = mark.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_on_a_laptop(made):
    study, url = made
    with open_tab(url, width=1366, height=768) as tab:
        page = drawn(tab)
        assert page.inner_text("h1") == NAMES[0] and "<img src=x>" in page.inner_text("#table-problems")
        for said in ("40 items\n13 truncated", "No font here has '循环'"):
            assert said in page.inner_text("body")

        page.mouse.move(*centre_of_mark(page, arm=6, loops=3))
        by_seed, tip = seed_losses(study, NAMES[6], 3).mean(1), page.inner_text("#tip")
        assert tip.startswith(NAMES[6]) and "loops: 3" in tip
        interval = stats.ttest_1samp(by_seed, 0).confidence_interval()
        assert numbers(tip)[:3] == pytest.approx([by_seed.mean(), *interval], abs=1e-5)

        page.locator("#figure-flops").get_by_role("button", name=NAMES[1]).click()
        for figure in ("validation_loss", "flops", "tasks"):
            lines = page.locator(f"#figure-{figure} .panel").first.locator(".mark-line path").all()
            assert [line.get_attribute("opacity") for line in lines] == ["0.1", "1", *["0.1"] * 5]

        for ours, theirs, verdict in ((3, 1, "better"), (1, 3, "worse")):
            for name, value in {"arm": ours, "other": theirs, "depth": 10}.items():
                page.select_option(f"#compare [name={name}]", str(value))
            gaps = seed_losses(study, NAMES[ours], 5) - seed_losses(study, NAMES[theirs], 5)
            over = [stats.ttest_1samp(gaps.mean(axis), 0).confidence_interval() for axis in (0, 1)]
            answer = page.inner_text("#compare output")
            assert numbers(answer) == pytest.approx([gaps.mean(), *over[0], *over[1]], abs=5e-4)
            assert f"Verdict: {verdict}. It is not corrected" in answer
        for name, value in {"arm": 1, "other": 0, "depth": 4}.items():
            page.select_option(f"#compare [name={name}]", str(value))
        among = study.differences().set_index(["arm", "measure", "depth"]).corrected_for[NAMES[1], "validation_loss", 4]
        assert among > 1 and f"It is corrected for {among:.0f} comparisons" in page.inner_text("#compare output")

        links = [page.locator("#table-verdicts a").first, *page.locator("#figure-proofwriter_by_difficulty a").all()]
        for link in links:
            link.evaluate("link => link.scrollIntoView({block: 'end'})")  # where a panel once took the click
            box = link.bounding_box()
            with page.expect_download() as download:
                page.mouse.click(box["x"] + 8, box["y"] + 8, delay=50)
            assert download.value.path().read_bytes() == (study.report / download.value.suggested_filename).read_bytes()
        assert set(pd.read_csv(io.BytesIO(download.value.path().read_bytes())).difficulty) == set(range(6))

        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 680, "height": 900})  # A4, within its margins
        assert (
            max(page.evaluate("[...document.querySelectorAll('table')].map(t => t.getBoundingClientRect().right)"))
            <= 680
        )
        assert tab.errors == [] and [each for each in tab.requests if not each.startswith("data:")] == [url]


def test_on_a_phone(made):
    study, url = made
    with open_tab(url, **PHONE) as tab:
        page = drawn(tab)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        ends = "[...document.querySelectorAll('.panel text, .legend > *')].map(e => e.getBoundingClientRect().right)"
        assert 300 < max(page.evaluate(ends)) <= 390
        tables = page.locator(".table:visible").all()
        cut = [table.locator("table").bounding_box()["width"] > 372 for table in tables]
        assert any(cut) and [table.locator(".more").is_visible() for table in tables] == cut

        x, y = centre_of_mark(page, arm=6, loops=3)
        page.touchscreen.tap(x + 6, y + 4)
        assert numbers(page.inner_text("#tip"))[0] == pytest.approx(seed_losses(study, NAMES[6], 3).mean(), abs=1e-5)
        with page.expect_download() as download:
            page.get_by_role("link", name="all_scores.csv").tap()
        assert download.value.path().read_bytes() == (study.report / "all_scores.csv").read_bytes()
        assert not page.is_visible("#tip") and tab.errors == []


def test_in_a_frame_that_forbids_downloads_as_mlflows_does(made, tmp_path):
    study, url = made
    (tmp_path / "outer.html").write_text(f'<iframe sandbox="allow-scripts" src="{url}" width="900" height="700">')
    with open_tab((tmp_path / "outer.html").as_uri()) as tab:
        frame = tab.page.frame_locator("iframe")
        frame.locator("#figure-validation_loss .mark-line path").first.wait_for(state="attached")
        frame.locator("#table-verdicts a").first.click()
        assert frame.locator(".aid textarea").input_value() == (study.report / "verdicts.csv").read_text()
