"""What keeps a run folder one experiment."""

import pytest

from looped_common.errors import UserError
from pipeline.runtime.devices import claim_device
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.checkpoints import prune
from pipeline.train.config import build_config
from pipeline.train.job import OtherRun, preflight, run_dir
from tests.shards import make_data, tiny_run
from tests.tiny import tiny_model

SCALING = {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4}
SCALING |= {"original_max_position_embeddings": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("guards"))


def check(data, folder, **changes):
    return preflight(build_config([tiny_run(data, folder / "run", **changes)], "test"), ranks=1)


def begin(job):
    job.run.create(job.describe(), {})
    job.run.checkpoint(1).mkdir(parents=True)


def test_a_setting_that_was_null_is_part_of_the_recipe_and_an_idle_one_is_not(data, tmp_path):
    begin(check(data, tmp_path))
    check(data, tmp_path, model={"history_window": 1}, train={"micro_batch": 1, "zero_stage": 3})
    with pytest.raises(OtherRun, match=r"model\.rope_scaling: None -> "):
        check(data, tmp_path, model={"rope_scaling": SCALING})


def test_a_parent_may_go_but_not_change(data, tmp_path):
    parent = tmp_path / "parent"
    tiny_model(seed=0).save(parent)
    begin(check(data, tmp_path, train={"init_from": str(parent)}))
    tiny_model(seed=0).save(parent)
    check(data, tmp_path, train={"init_from": str(parent)})
    tiny_model(seed=1).save(parent)
    with pytest.raises(OtherRun, match="now holds other weights"):
        check(data, tmp_path, train={"init_from": str(parent)})
    parent.rename(tmp_path / "elsewhere")
    check(data, tmp_path, train={"init_from": str(parent)})


def test_the_spelling_of_a_parents_path_moves_no_run(data):
    configs = [build_config([tiny_run(data, train={"init_from": path})], "test") for path in ("m", "./m/", "other")]
    assert run_dir(configs[0]) == run_dir(configs[1]) != run_dir(configs[2])


def test_a_milestone_outlasts_an_attempt_that_does_not_list_it(tmp_path):
    run = RunFolder(tmp_path)
    for step, milestones in ((1, {2}), (2, {2}), (3, ()), (4, ())):
        run.checkpoint(step).mkdir(parents=True)
        prune(run, 1, milestones)
    assert run.checkpoint_steps() == [2, 4]


def test_a_job_with_gpus_never_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    with pytest.raises(UserError, match="cannot use them"):
        claim_device()
