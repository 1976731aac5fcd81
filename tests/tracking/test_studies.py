from dataclasses import replace

from looped_common.files import write_text
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import StudyFolder, Trial
from pipeline.tracking import sync
from tests.tracking.folders import (
    evaluate_run,
    evaluated,
    finish,
    finished_run,
    lineage,
    start_run,
    take_steps,
    write_study,
)
from tests.tracking.reading import Reader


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
    assert r"| \<b\>\|\[x\](y) | 42 |" in note


def test_studies_of_one_name_keep_their_own_arms_and_no_other_experiment(runs, store, data):
    studies = [write_study(runs / name, "demo", {name: finished_run(runs / name / name, data)}) for name in "ab"]
    sync(runs)
    assert "nothing had changed" in sync(runs)
    assert [store.run(f"{name}, seed 42").data.tags["arm"] for name in "ab"] == ["a", "b"]
    studies[0].members[0] = replace(studies[0].members[0], is_other_run=True)
    studies[0].write()
    sync(runs)
    assert [store.run(name).data.tags.get("arm") for name in ("a", "b, seed 42")] == [None, "b"]


def test_an_arm_may_belong_to_two_studies(runs, store, data):
    one, two, shared = (finished_run(runs / name, data) for name in ("one", "two", "shared"))
    evaluate_run(shared, {4: 0.5})
    sync(write_study(runs, "y", {"two": two, "in y": shared}).path)
    sync(write_study(runs, "x", {"one": one, "in x": shared}).path)
    evaluate_run(shared, {4: 0.25})
    sync(shared.path)

    def ties(name):
        tags = store.run(name).data.tags
        parent = store.client.get_run(tags["mlflow.parentRunId"]).info.run_name
        return parent, {key: value for key, value in tags.items() if not key.startswith(("mlflow.", "looped."))}

    in_x = {"study.x": "in x", "baseline.x": "one", "study_id.x": store.run("x").data.tags["looped.id"]}
    in_y = {"study.y": "in y", "baseline.y": "two", "study_id.y": store.run("y").data.tags["looped.id"]}
    assert ties("in x, seed 42") == ("x", {"arm": "in x", "baseline": "one", **in_x, **in_y})
    write_study(runs, "x", {"one": one})
    sync(runs)
    assert ties("in y, seed 42") == ("y", {"arm": "in y", "baseline": "two", **in_y})


def test_what_a_user_types_stays(runs, store, data):
    run = start_run(runs / "a", data)
    write_study(runs, "s", {"base": run})
    sync(run.path)  # as training does: the run's study comes along, and names it
    arm, study = (store.run(name).info.run_id for name in ("base, seed 42", "s"))
    edited_table = "| arm | seed | baseline | run | state |\n| mine |"
    typed = {
        arm: {"mlflow.runName": "my arm", "baseline": "yes!", "mlflow.note.content": "Why"},
        study: {"mlflow.runName": "my study", "mlflow.note.content": edited_table},
    }
    for run_id, tags in typed.items():
        for key, value in tags.items():
            store.client.set_tag(run_id, key, value)

    take_steps(run, range(1, 7))
    write_study(runs, "s", {"renamed": finish(run)})
    for score in (0.5, 0.25):
        evaluate_run(run, {4: score})
        sync(runs)
    assert (store.history("my arm", "eval/overall"), store.run("my study").info.status) == ([(10, 0.25)], "FINISHED")
    assert store.run("my arm").data.tags["arm"] == "renamed"
    for run_id, tags in typed.items():
        assert tags.items() <= store.client.get_run(run_id).data.tags.items()


def test_a_study_holds_its_trials_and_its_own_scores_of_a_shared_run(runs, store, data):
    shared, tried = finished_run(runs / "shared", data), finished_run(runs / "tried", data)
    evaluate_run(shared, {4: 0.5})
    evaluated(shared.path / "eval-1234", shared.model, lineage(shared), {4: 0.25, 8: 0.25})
    study = write_study(runs, "s", {"base": shared})
    members = [replace(study.members[0], evaluation_name="eval-1234")]
    replace(study, members=members, trials=[Trial("base", None, 42, tried, settings={"optim.lr": 0.01})]).write()
    sync(study.path)

    scores = {run.info.run_name: run.data.metrics.get("eval/overall") for run in store.runs("tags.`study.s` != ''")}
    assert scores == {"base, seed 42": 0.5, "base, seed 42, scored for s": 0.25, "base lr=0.01, seed 42": None}


def test_a_run_that_a_study_dropped_as_it_moved_is_no_longer_its_arm(runs, store, data, tmp_path):
    old = write_study(runs, "s", {"a": finished_run(runs / "old", data)})
    sync(runs)
    moved = runs.rename(tmp_path / "moved")
    study = write_study(moved, "s", {"a": finished_run(moved / "new", data)})
    replace(study, dropped=[RunFolder(moved / old.members[0].run.path.name)]).write()
    sync(moved)
    [arm] = Reader(moved / "mlflow.db").runs("tags.`study.s` != ''")
    assert arm.data.tags["looped.folder"] == str(moved / "new")


def test_trials_can_be_sorted_by_the_loss_that_judged_them(runs, store, data):
    tried = [finished_run(runs / name, data) for name in "abc"]

    def ranked(*losses):
        pairs = enumerate(zip(tried, losses, strict=True))
        trials = [Trial("arm", None, 42, run, settings={"optim.lr": at}, loss=loss) for at, (run, loss) in pairs]
        StudyFolder(runs / "studies/tuned", "tuned", [], trials).write()
        sync(runs)
        assert "nothing had changed" in sync(runs)
        key, experiment = "metrics.`tuning_loss/tuned`", store.run("tuned").info.experiment_id
        return [run.data.tags["arm"] for run in store.client.search_runs([experiment], f"{key} > 0", order_by=[key])]

    assert ranked(2.5, 1.5, None) == ["arm lr=1", "arm lr=0"]
    assert ranked(None, 1.5, 1.2) == ["arm lr=2", "arm lr=1"]
