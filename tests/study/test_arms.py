import json

import pytest

from looped_common.errors import UserError
from pipeline.execute.jobs import data_recipe
from pipeline.study.arms import load_study
from pipeline.study.lookup import load_config
from pipeline.train.cost import total_steps
from pipeline.train.job import run_dir


def study_of(tmp_path, overrides=None, **content):
    (tmp_path / "mine.yaml").write_text(json.dumps({"base": "qwen/4x7", **content}))
    return load_study(tmp_path / "mine.yaml", overrides)


def names(study):
    return [arm.name for arm in study.arms]


def test_the_built_in_studies_hold_the_papers_arms():
    assert names(load_study("allocation")) == [f"llama-{each}" for each in ("20x1", "10x2", "5x4", "4x5", "2x10")]
    # Each count is the table's, plus the BaseLoop that its arms are compared with.
    sizes = {"initial-state": 4 * 2 + 1, "history": 3 * 3 + 1, "time": 4 * 4 + 1, "pilot": 4 * 2, "boundaries-qwen": 4}
    assert {name: len(load_study(name).arms) for name in sizes} == sizes
    models = [arm.config.model for arm in load_study("combinations").arms]
    kinds = [(model.initial != "none", model.history != "none", model.time) for model in models]
    gates = ("loop_gate", "branch_gate")
    assert {(True, True, "none"), *((i, not i, gate) for i in (True, False) for gate in gates)} <= set(kinds)
    assert sum(i and h and time in gates for i, h, time in kinds) == 4
    rates = {arm.config.model.variant: arm.config.optim.lr for arm in load_study("pilot").arms}
    assert rates == {"standard": 1.573e-3, "huginn": 1.573e-3, "loopformer": 1e-3}


@pytest.mark.parametrize("name", ["boundaries-llama", "boundaries-qwen"])
def test_a_coreloop_has_the_depths_of_its_baseline(name):
    layouts = {arm.name: (arm.config.model.shape, arm.baseline) for arm in load_study(name).arms}
    pairs = [(shape, layouts[baseline][0]) for shape, baseline in layouts.values() if shape.prelude + shape.coda]
    assert len(pairs) >= 3
    for ours, base in pairs:
        assert ours.prelude + ours.core + ours.coda == base.core
        assert ours.prelude + ours.core * ours.loops + ours.coda == base.core * base.loops


def test_an_arm_is_one_run_however_it_is_reached():
    folders = {}
    for name in ("history", "time", "combinations"):
        for arm in load_study(name).arms:
            assert folders.setdefault(arm.name, run_dir(arm.config)) == run_dir(arm.config)
    assert len(set(folders.values())) == len(folders)
    for name in ("qwen/4x7-h-lg", "qwen/4x7-h-channel2-lg", "qwen-4x7-h-channel2-lg"):
        assert run_dir(load_config(name, {"train.micro_batch": 2})) == folders["qwen-4x7-h-channel2-lg"]
    assert run_dir(load_config("qwen/4x7", {"optim.lr": 1e-3})) != folders["qwen-4x7"]


def test_an_arm_is_compared_with_itself_unconditioned_or_else_the_first():
    baselines = {arm.name: arm.baseline for arm in load_study("time").arms}
    assert [baselines[name] for name in ("qwen-7x4-bg", "qwen-7x4", "qwen-28x1")] == ["qwen-7x4", "qwen-28x1", None]


@pytest.mark.parametrize(
    "option", [{"model.loop_gate_base": "input"}, {"optim.muon_adapters": False}, {"run.dir": "x"}]
)
def test_an_option_of_the_conditioning_does_not_hide_the_plain_arm(tmp_path, option):
    study = study_of(tmp_path, arms=[{"model.layout": "28x1"}, {}, {"model.time": "loop_gate"} | option])
    assert study.arms[2].baseline == "qwen-4x7"


def test_a_rate_for_each_arm_does_not_hide_the_plain_arm(tmp_path, capsys):
    gated = {"model.time": "loop_gate", "optim.lr": 3e-3}
    arms = [{"model.layout": "28x1"}, {"optim.lr": 2e-3}, gated, gated | {"name": "more", "optim.clip": 2}]
    assert [arm.baseline for arm in study_of(tmp_path, arms=arms).arms[2:]] == ["qwen-4x7", "qwen-28x1"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'more' differs from 'qwen-4x7' in more than its conditioning" in warning


def test_the_paper_is_its_studies_70_runs_with_their_own_baselines():
    paper = load_study("paper")
    parts = [load_study(question.name) for question in paper.questions]
    assert len(paper.arms) == 70
    assert {run_dir(arm.config) for arm in paper.arms} == {run_dir(arm.config) for part in parts for arm in part.arms}
    for question, part in zip(paper.questions, parts, strict=True):
        assert question.baselines == {arm.name: arm.baseline for arm in part.arms}


def test_the_pilot_compares_looped_arms_under_one_optimizer():
    configs = {arm.name: arm.config for arm in load_study("pilot").arms}
    looped = [arm for arm in load_study("pilot").arms if arm.config.model.shape.loops > 1]
    assert [arm.config.optim.name == configs[arm.baseline].optim.name for arm in looped] == [True] * 6


def test_a_grid_drops_repeats_and_tells_arms_apart(tmp_path):
    grid = {"model.history": ["none", "scalar"], "model.history_window": [1, 2]}
    assert names(study_of(tmp_path, arms=[{"grid": grid}])) == ["qwen-4x7", "qwen-4x7-h-scalar1", "qwen-4x7-h-scalar2"]
    rates = study_of(tmp_path, arms=[{"grid": {"optim": {"lr": [1e-3, 2e-3]}}}])
    assert names(rates) == ["qwen-4x7 lr=0.001", "qwen-4x7 lr=0.002"]


def test_arms_that_are_one_run_are_warned_of(tmp_path, capsys):
    assert names(study_of(tmp_path, arms=[{}, {"train.zero_stage": 2}])) == ["qwen-4x7"]
    assert "differ only in train.zero_stage" in capsys.readouterr().err


def test_overrides_reach_every_arm_or_the_study(tmp_path):
    study = study_of(tmp_path, {"train.steps": 5, "seeds": [1, 2]}, arms=[{}, {"train.tokens": 1e9, "optim.lr": 1}])
    assert [(config.train.seed, total_steps(config, 2048)) for _, config in study.runs()] == [(1, 5)] * 2 + [(2, 5)] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"arms": [{}, {"model.histroy": "dense"}]}, r"arm 2: unknown key 'model.histroy'; did you mean 'history'"),
        ({"arms": [{"grid": {"model.time": "adaln"}}]}, r"model.time: a grid gives each key a list"),
        ({"arms": [{}], "baseline": "qwen-4x8"}, r"baseline 'qwen-4x8' .* did you mean 'qwen-4x7'"),
        ({"arms": [{"run.dir": "x"}], "seeds": [1, 2]}, r"several runs would share"),
        ({"arms": [{"train.seed": 1}], "seeds": [1, 2]}, r"sets train.seed"),
        ({"arms": [{"name": "a"}, {"name": "b"}]}, r"'a' and 'b' are the same run"),
        ({"arms": [{}], "name": "../up"}, r"name"),
        ({"arms": [{"grid": {"data.recipe.seq_len": [512, 2048]}}]}, r"differ only in data.recipe"),
        ({"arms": [{"grid": {"train.micro_batch": [2, 4]}}]}, r"train.micro_batch does not change what is trained"),
        ({"arms": [{"grid": {"run.dir": ["a", "b"]}}]}, r"run.dir does not change what is trained"),
        ({"arms": [{"grid": {"optim.lr": [1, 2]}}], "tune": {"optim.lr": [1, 2]}}, r"optim.lr is tuned, and set by"),
        ({"arms": [{}], "tune": {"optim.lr": 1e-3}}, r"optim.lr: a grid gives each key a list"),
        ({"arms": [{}], "tune": {"optim.lr": [1e-3, -1]}}, r"optim.lr: input should be greater than 0"),
        ({"arms": [{}], "tune": {"train.seed": [1, 2]}}, r"other than the seed"),
        ({"arms": [{}], "tune": {"train.micro_batch": [1, 2]}}, r"does not change what is trained"),
        ({"arms": [{"run.dir": "x"}], "tune": {"optim.lr": [1, 2]}}, r"several runs would share"),
        ({"arms": [{"grid": {key: [*range(10)] for key in "abcdef"}}]}, r"1,000,000 is over the limit"),
        ({"arms": [{}], "questions": {"time": "?"}}, r"questions: bring their own"),
        ({"base": None, "questions": {"paper": "?"}}, r"'paper' needs arms of its own"),
        ({"base": None, "questions": {"small": "?"}, "analyze": False}, r"'small' sets evaluate, seeds, which all"),
        ({"arms": []}, r"arms"),
        ({"arms": [{}], "seed": [1]}, r"did you mean 'seeds'"),
    ],
)
def test_a_bad_study_names_its_key(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        study_of(tmp_path, **content)


def test_each_familys_recipe_covers_its_run_and_is_dropped_for_other_data():
    for name in ("qwen/4x7", "llama/4x5", "llama/12x1"):
        config = load_config(name, {})
        assert data_recipe(config).tokens >= total_steps(config, 2048) * 1280 * 2048
    assert data_recipe(load_config("qwen/4x7", {"data.path": "my-own"})) is None
    smaller = data_recipe(load_config("qwen/4x7", {"data.recipe.tokens": 1e9}))
    assert (smaller.tokens, smaller.dataset) == (10**9, "HuggingFaceFW/fineweb-edu")


def test_a_question_may_be_a_file_and_takes_the_seeds_of_the_whole(tmp_path):
    (tmp_path / "part.yaml").write_text("{base: qwen/4x7, arms: [{}], seeds: [1]}")
    study = study_of(tmp_path, base=None, questions={"part.yaml": "?"}, seeds=[2, 3])
    assert [config.train.seed for _, config in study.runs()] == [2, 3]
