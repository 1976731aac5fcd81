from dataclasses import replace

from looped_common.files import write_text
from pipeline.runs.run_folder import RunFolder
from pipeline.tracking import sync
from tests.tracking.folders import evaluate_run, finished_run, write_study


def test_a_study_is_a_parent_run_with_its_report(runs, store, data, tmp_path):
    arms = {"base": finished_run(runs / "a", data), "<b>|[x](y)": finished_run(runs / "b", data)}
    study = write_study(runs, "it's `odd`", arms | {"late": RunFolder(runs / "c")})
    write_text(study.report / "old.csv", "")
    sync(study.path)
    (study.report / "old.csv").unlink()
    write_text(study.report / "figures" / "index.html", "<p>new")
    sync(study.path)

    parent = store.run("it's `odd`")
    children = store.runs(f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    assert {run.data.tags["arm"]: run.data.tags.get("baseline") for run in children} == {
        "base": None,
        "<b>|[x](y)": "base",
    }
    assert store.files(parent) == ["report/figures/index.html"]
    assert store.artifact("it's `odd`", "report/figures/index.html", tmp_path) == "<p>new"
    note = parent.data.tags["mlflow.note.content"]
    assert "| late | 42 | base | c | not started |" in note
    assert not set("<[(") & set(note)


def test_studies_of_one_name_keep_their_own_arms_and_no_other_experiment(runs, store, data):
    studies = [write_study(runs / name, "demo", {name: finished_run(runs / name / name, data)}) for name in "ab"]
    sync(runs)
    assert "nothing had changed" in sync(runs)
    assert [store.run(name).data.tags["arm"] for name in "ab"] == ["a", "b"]
    studies[0].members[0] = replace(studies[0].members[0], is_other_run=True)
    studies[0].write()
    sync(runs)
    assert [store.run(name).data.tags.get("arm") for name in "ab"] == [None, "b"]


def test_an_arm_may_belong_to_two_studies(runs, store, data):
    one, two, shared = (finished_run(runs / name, data) for name in ("one", "two", "shared"))
    evaluate_run(shared, {4: 0.5})
    sync(write_study(runs, "y", {"two": two, "in y": shared}).path)
    sync(write_study(runs, "x", {"one": one, "in x": shared}).path)
    evaluate_run(shared, {4: 0.25})
    sync(shared.path)

    def ties():
        tags = store.run("shared").data.tags
        parent = store.client.get_run(tags["mlflow.parentRunId"]).info.run_name
        return parent, {key: value for key, value in tags.items() if not key.startswith(("mlflow.", "looped."))}

    in_x = {"study.x": "in x", "baseline.x": "one", "study_id.x": store.run("x").data.tags["looped.id"]}
    in_y = {"study.y": "in y", "baseline.y": "two", "study_id.y": store.run("y").data.tags["looped.id"]}
    assert ties() == ("x", {"arm": "in x", "baseline": "one", **in_x, **in_y})
    write_study(runs, "x", {"one": one})
    sync(runs)
    assert ties() == ("y", {"arm": "in y", "baseline": "two", **in_y})
