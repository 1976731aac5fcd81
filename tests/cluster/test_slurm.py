"""`make test-cluster`: the user's commands, through a real sbatch."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from data_prep import read_manifest
from looped_common.settings import LAUNCH
from pipeline.evaluate import read_scores
from pipeline.runs.run_folder import RunFolder
from pipeline.runs.study_folder import StudyFolder
from pipeline.train.config import build_config
from pipeline.train.reference import read_split, train_plainly
from tests.cluster.private_slurm import ADDRESSES, INTERFACE, PROGRAMS, private_slurm, wait_until
from tests.conftest import missing_tool
from tests.shards import make_data, tiny_run
from tests.tiny import tiny_model

pytestmark = pytest.mark.cluster

PROFILE = {
    "partition": "main",
    "nodes": 2,
    "cpus_per_node": 1,
    "time": "30:00",
    "setup": [f"export GLOO_SOCKET_IFNAME={INTERFACE}"],
    "data_parts": 2,
    "evaluate": {"nodes": 2},
    "cpu": {"cpus_per_node": 1},
}


@pytest.fixture(scope="module")
def slurm():
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        missing_tool(f"needs {', '.join(absent)}: install Debian's slurm-wlm, munge and iproute2")
    if os.geteuid():
        missing_tool("needs root, to make network namespaces")
    with tempfile.TemporaryDirectory(prefix="slurm-") as root, private_slurm(Path(root)) as running:
        yield running


@pytest.fixture
def home(tmp_path):
    """A working folder whose name would break an unquoted script, with text to pack and a profile."""
    folder = tmp_path / "it's 100%j $(touch injected) #1"
    make_data(folder / "source")
    recipe = {"input": "source/text.jsonl", "tokenizer": "source/tokenizer.json", "out": "shards", "seq_len": 16}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"val_fraction": 0.1, "task_bytes": 4000}))
    (folder / "cluster.yaml").write_text(json.dumps(PROFILE))
    yield folder
    assert not list(tmp_path.rglob("injected"))


def logs(home):
    return "\n".join(f"== {path.name}\n{path.read_text()[-3000:]}" for path in sorted(home.rglob("*.log")))


def weights(run):
    return load_file(run.model / "model.safetensors")


def test_data_array_then_training_that_is_warned_preempted_and_cancelled(slurm, home):
    # Steps of a second or two, so that a rank killed too early cannot have saved by luck.
    slow_steps = {"steps": 10, "global_batch": 160, "micro_batch": 1, "allow_repeats": True}
    config = tiny_run("shards", "runs/disturbed", train=slow_steps)
    (home / "run.yaml").write_text(json.dumps(config))
    run, submit = RunFolder(home / "runs/disturbed"), ("train", "run.yaml", "--cluster", "cluster.yaml")
    slurm.looped("data", "prepare", "recipe.yaml", "--cluster", "cluster.yaml", cwd=home)
    job = re.search(r"Submitted job (\d+)", slurm.looped(*submit, cwd=home))[1]
    assert f"is already job {job}" in slurm.looped(*submit, cwd=home)
    (home / "run.yaml").write_text("the queued job has its own copy")

    def wait_for_steps(attempt):
        def is_training():
            assert job in slurm.queue(), logs(home)
            start = run.attempts()[-1].from_step if len(run.attempts()) == attempt else None
            return start is not None and len(list(run.metrics())) > start

        wait_until(is_training, explain=lambda: logs(home))

    wait_for_steps(attempt=1)
    slurm.run("scancel", "--signal=USR1", "--batch", job)  # what the time warning sends
    wait_for_steps(attempt=2)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_for_steps(attempt=3)
    slurm.run("scancel", job)
    (home / "run.yaml").write_text(json.dumps(config))
    assert "Submitted job" in slurm.looped(*submit, cwd=home), "a cancelled job must not requeue"
    wait_until(lambda: not slurm.queue(), explain=lambda: logs(home))

    attempts = run.attempts()
    assert [each.outcome for each in attempts] == ["stopped", "stopped", "stopped", "finished"], logs(home)
    assert all("saved step" in each.reason for each in attempts[:3]), logs(home)
    assert [each.slurm_job for each in attempts[:3]] == [job] * 3
    assert [record["step"] for record in run.metrics()] == list(range(1, 11))
    assert read_manifest(home / "shards").train == read_manifest(home / "source/data").train
    slurm.looped("train", "run.yaml", "run.dir=runs/undisturbed", "--nproc=2", cwd=home)
    torch.testing.assert_close(weights(run), weights(RunFolder(home / "runs/undisturbed")), atol=0, rtol=0)


def test_the_accelerate_script_by_hand_on_two_hosts_equals_one_process(slurm, home):
    tree = tiny_run(home / "source/data", home / "run")
    (home / "run.yaml").write_text(json.dumps(tree))
    shared = {"NODES": "2", "MAIN_HOST": ADDRESSES["n1"], "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": INTERFACE}
    hosts = [
        subprocess.Popen(
            slurm.on(node, LAUNCH / "accelerate.sh", home / "run.yaml"),
            env=slurm.environment | shared | {"NODE_RANK": str(rank)},
        )
        for rank, node in enumerate(ADDRESSES)
    ]
    assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    run = RunFolder(home / "run")
    expected = train_plainly(build_config([tree], "test"), [record["lr"] for record in run.metrics()]).model
    assert run.attempts()[0].ranks == 2
    torch.testing.assert_close(weights(run), dict(expected.named_parameters()), atol=1e-5, rtol=0)


def test_the_doctor_and_an_evaluation_as_jobs(slurm, home):
    tiny_model().save(home / "model", home / "source/data/tokenizer.json")
    slurm.looped("doctor", "--cluster", "cluster.yaml", cwd=home)
    slurm.looped("eval", "model", "--data=source/data", "--loops=3", "--out=eval", "--cluster=cluster.yaml", cwd=home)
    wait_until(lambda: not slurm.queue(), 600, lambda: logs(home))

    assert "All checks passed" in logs(home)
    ids = read_split(home / "source/data", "val")
    expected = F.cross_entropy(tiny_model()(ids, loops=3).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert read_scores(home / "eval")[0].value == pytest.approx(expected.item(), abs=1e-5)


def test_a_study_completes_though_one_arm_diverges(slurm, home):
    study = {
        "base": tiny_run("shards") | {"data.recipe": "recipe.yaml"},
        "arms": [{"name": "good"}, {"name": "explodes", "optim.lr": 1e30}],
        "evaluate": {"tasks": "none"},
        "analyze": {"sequences": 2},
    }
    (home / "tiny.yaml").write_text(json.dumps(study))
    slurm.looped("study", "tiny.yaml", "--cluster", "cluster.yaml", cwd=home)
    wait_until(lambda: not slurm.queue(), 600, lambda: logs(home))

    folder = StudyFolder.open(home / "runs/studies/tiny")
    good, explodes = (member.run for member in folder.members)
    assert (good.state(), explodes.state(), len(explodes.attempts())) == ("finished", "diverged", 1), logs(home)
    with (good.evaluation / "scores.csv").open() as file:
        assert {int(row["loops"]) for row in csv.DictReader(file)} == set(range(1, 13))
    assert (good.analysis / "geometry.csv").is_file(), logs(home)
    page = (folder.report / "index.html").read_text()
    assert "explodes" in page and "diverged" in page
