"""After any history, each number in the report and MLflow is a fresh study's, or is marked out of date."""

import os
import random
import shutil
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from pytest import approx

from pipeline.runtime.study_folder import StudyFolder
from tests.commands import looped
from tests.shards import make_data
from tests.together.projects import EXAMPLES, change_weights, study, table, write_study, write_task
from tests.together.trainers import Killed

STEPS, SAVED_EVERY, MOVES = 4, 2, 6
SEEDS = range(int(os.environ.get("LOOPED_TEST_HISTORIES", 5)))
KEYS = {"optim.lr": (3e-3, 2e-2), "data.mask_documents": (False, True), "train.zero_stage": (1, 2)}
ROW = ["arm", "measure", "loops", "n"]


class Project:
    """A study of two arms in the working folder. Each public method is one thing that its owner may do."""

    def __init__(self, draw, trainers, synced):
        self._draw, self._trainers, self._synced = draw, trainers, synced
        self.inputs = {key: values[0] for key, values in KEYS.items()}
        self.inputs |= {"loops": "2", "items": 10, "documents": 150, "gate_bias": 0.0}
        self.runs, self.data, self.launched = Path("runs"), Path("shards"), None
        self.trained, self.lost = Counter(), Counter()

    def edit_a_key(self):
        key, values = self._draw.choice([*KEYS.items(), ("loops", ("2", "1,2"))])
        self.inputs[key] = values[values.index(self.inputs[key]) - 1]

    def edit_the_task_file(self):
        self.inputs["items"] += 3

    def edit_an_input(self):
        self.inputs["documents"] = 350 - self.inputs["documents"]
        shutil.rmtree(self.data, ignore_errors=True)  # as the refusal to mix two inputs advises

    def edit_the_plugin(self):
        self.inputs["gate_bias"] = 3 - self.inputs["gate_bias"]

    def edit_weights(self):
        if run := self._some_run():
            self._draw.choice([change_weights, lambda run: shutil.rmtree(run.model)])(run)

    def move_a_folder(self):
        name = self._draw.choice(["runs", "data"])
        old, new = getattr(self, name), Path(f"{getattr(self, name)}-moved")
        setattr(self, name, old.rename(new) if old.exists() else new)

    def kill(self):
        if self.inputs == self.launched:  # then there would be nothing to kill
            self._draw.choice([self.edit_the_plugin, self.edit_an_input])()
        self._trainers.kill_after = self._draw.randint(1, STEPS - 1)
        with suppress(Killed):
            self.launch(self._draw.choice((1, 2)))
        self._trainers.kill_after = None

    def resume_on_other_ranks(self):
        self.launch(2)

    def evaluate(self):
        if (run := self._some_run()) and self.data.exists():
            out = self._draw.choice([run.evaluation, self.runs / "evals" / run.path.name])
            assert looped("eval", run.path, "--data", self.data, "--loops=2", "--trust-code", "--out", out) == 0

    def sync(self):
        return self._synced(self.runs)

    def launch(self, ranks=1):
        self.write_inputs()
        self.launched, self._trainers.steps = dict(self.inputs), []
        try:
            study(f"--nproc={ranks}", root=self.runs)
        finally:
            for config, steps in self._trainers.steps:
                plugin = self.inputs["gate_bias"] if config.plugins else None
                experiment = (*(self.inputs[key] for key in ("optim.lr", "data.mask_documents", "documents")), plugin)
                self.trained[experiment] += steps
                self.lost[experiment] += (steps - 1) % SAVED_EVERY + 1 if steps == self._trainers.kill_after else 0

    def write_inputs(self):
        inputs = self.inputs
        text = make_data(Path(f"text-{inputs['documents']}"), documents=inputs["documents"]).parent
        for name in ("text.jsonl", "tokenizer.json"):
            shutil.copy2(text / name, name)
        write_task("items.jsonl", inputs["items"])
        Path("idea.py").write_text((EXAMPLES / "gated.py").read_text().replace("0.0)", f"{inputs['gate_bias']})"))
        recipe = {"input": "text.jsonl", "tokenizer": "tokenizer.json", "seq_len": 16, "val_fraction": 0.1}
        base = {key: inputs[key] for key in KEYS} | {"data.recipe": recipe, "train.checkpoint_every": SAVED_EVERY}
        arms = [{"name": "base"}, {"name": "idea", "model.initial": "gated"}]
        write_study(
            self.data, base, plugins="idea.py", arms=arms, evaluate={"tasks": "next.yaml", "loops": inputs["loops"]}
        )

    def reported(self):
        """Each score in the report, and the arms that it says are out of date or unfinished."""
        folder = StudyFolder.open(self.runs / "studies/mine")
        scores, problems = table(folder), table(folder, "problems")
        marked = set() if problems.empty else set(problems.arm[problems.scores == "missing"])
        return {} if scores.empty else scores.set_index(ROW).value.to_dict(), marked

    def mirrored(self):
        """Each loss and score that MLflow has for the study's arms."""
        store = self.sync()
        return {
            (run.data.tags["arm"], key, point.step): point.value
            for run in store.runs("tags.`study.mine` != ''")
            for key in run.data.metrics
            if "loss" in key or key.startswith("eval")
            for point in store.client.get_metric_history(run.info.run_id, key)
        }

    def _some_run(self):
        runs = [member.run for member in StudyFolder.open(self.runs / "studies/mine").members]
        runs = [run for run in runs if (run.model / "checks.json").exists()]
        return self._draw.choice(runs) if runs else None


ACTIONS = [
    Project.edit_a_key,
    Project.edit_the_task_file,
    Project.edit_an_input,
    Project.edit_the_plugin,
    Project.edit_weights,
    Project.move_a_folder,
    Project.kill,
    Project.resume_on_other_ranks,
    Project.evaluate,
    Project.sync,
]


def history(seed):
    """Dealt from shuffled decks, so that a few histories hold every action more than once."""
    draw = random.Random(0)
    decks = [action for _ in range(MOVES * (seed + 1)) for action in draw.sample(ACTIONS, len(ACTIONS))]
    return decks[MOVES * seed :][:MOVES]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_history_leaves_a_wrong_number_or_trains_a_step_twice(seed, trainers, synced):
    def fresh(inputs):
        Path(folder := f"fresh-{len(list(Path().glob('fresh-*')))}").mkdir()
        with chdir(folder):
            other = Project(None, trainers, synced)
            other.inputs = inputs
            other.launch()
            return other.reported()[0], other.mirrored()

    project = Project(random.Random(seed), trainers, synced)
    project.launch()
    project.sync()
    for action in history(seed):
        print("Then:", action.__name__)
        action(project)
        project.write_inputs()

    # Until the study is run again, it is the one that was last launched. Only its task's rows are read anew.
    as_launched = project.launched | {"items": project.inputs["items"]}
    scores, points = fresh(as_launched)
    assert looped("report", project.runs) == 0
    found, marked = project.reported()
    assert found == approx({row: scores.get(row) for row in found}, abs=2e-4)
    assert {arm for arm, *_ in found} | marked == {"base", "idea"}
    found = project.mirrored()
    assert found == approx({place: points.get(place) for place in found}, abs=2e-4)

    project.launch()
    if project.inputs != as_launched:
        scores, points = fresh(project.inputs)
    assert project.reported() == (approx(scores, abs=2e-4), set())
    assert project.mirrored() == approx(points, abs=2e-4)
    assert max((project.trained - project.lost).values()) == STEPS
