from pipeline.report.arms import read_arms
from pipeline.report.depth import draw_task, generated_tasks
from pipeline.study.report import read_answers
from tests.report.simulated import Simulated, write_study
from tests.tiny import WIDTHS

# CLUTRR's difficulties are 2 to 10, and these arms were trained up to 8.
GENERATED = {"layout": "1x2", "tasks": ("clutrr",), "items": 45, "sequences": 0}


def test_the_loops_needed_and_the_gain_follow_from_each_arms_reach(tmp_path, report):
    arms = [Simulated("Slow", reach=1, **GENERATED), Simulated("Fast", "Slow", reach=3, seeds=(1, 2), **GENERATED)]
    made = report(study := write_study(tmp_path, arms))
    needed = [[row[f"length_{n}"] for n in range(2, 11)] for row in made.rows("clutrr_needed")]
    assert needed == [[2, 3, 4, 5, 6, None, None, None, None], [1, 1, 2, 2, 2, 3, 3, 3, 4]]
    assert [row["least_gain"] for row in made.rows("clutrr_gains")] == [0, 100]

    (generated,) = generated_tasks(read_arms(study))
    at_eight = [mark.place["y"] for mark in draw_task(generated).panels[0].marks if mark.kind == "point"]
    assert at_eight == [*[0] * 6, 0, 0, 100, 100, 100, 100]


def test_a_single_arm_gets_a_sentence(tmp_path, report):
    settings = {"model": WIDTHS, "train.loop_sampling": "uniform"}
    made = report(study := write_study(tmp_path, [Simulated("Only", reach=2, settings=settings, **GENERATED)]))
    (sentence,) = read_answers(study)
    assert "guessing solves 25%, the same model solved 0% with 2 loops and 100% with 6" in sentence
    first_screen = made.page.partition("<header>")[2].partition("</header>")[0]
    assert sentence in first_screen and "Only trained with 1 to 3 loops" in first_screen
