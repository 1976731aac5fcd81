"""`make test-cluster`: the user's commands, through a real sbatch, on a file system that caches as NFS does."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from data_prep import read_manifest
from looped_common.settings import LAUNCH, flatten, parse_overrides
from pipeline.evaluate import read_scores
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.lookup import load_config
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
    "setup": [f"export GLOO_SOCKET_IFNAME={INTERFACE} OMP_NUM_THREADS=1"],
    "data_parts": 2,
    "evaluate": {"nodes": 2},
    "cpu": {"cpus_per_node": 1},
}
# In a job each step takes a second, so that a rank killed too early cannot have saved by luck.
SLOW_PLUGIN = """
import os, time
from pipeline.extend import SCHEDULES, Schedule

@SCHEDULES.add("slow")
class Slow(Schedule):
    def shape(self, step):
        time.sleep("RANK" in os.environ and "SLURM_JOB_ID" in os.environ)
        return 1 / step
"""


@pytest.fixture(scope="module")
def slurm():
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        missing_tool(f"needs {', '.join(absent)}: install Debian's slurm-wlm, munge, iproute2 and fuse3")
    if os.geteuid():
        missing_tool("needs root, to make network namespaces")
    with tempfile.TemporaryDirectory(prefix="slurm-") as root, private_slurm(Path(root)) as running:
        yield running


@pytest.fixture
def home(slurm):
    """A working folder whose name would break an unquoted script, with text to pack and a profile."""
    folder = Path(tempfile.mkdtemp(dir=slurm.shared), "it's 100%j $(touch injected) #1")
    make_data(folder / "source")
    recipe = {"input": "source/text.jsonl", "tokenizer": "source/tokenizer.json", "out": "shards", "seq_len": 16}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"val_fraction": 0.1, "task_bytes": 4000}))
    (folder / "cluster.yaml").write_text(json.dumps(PROFILE))
    yield folder
    slurm.run("scancel", "--me")
    print(logs(folder))  # pytest shows them if the test failed
    assert not list(slurm.shared.rglob("injected"))


def use_a_container(slurm, home):
    inside = {"wrapper": slurm.container(), "srun_options": {"mpi": "none"}}
    (home / "cluster.yaml").write_text(json.dumps(PROFILE | inside))


def logs(home):
    return "\n".join(f"== {path.name}\n{path.read_text()[-3000:]}" for path in sorted(home.rglob("*.log")))


def weights(run):
    return load_file(run.model / "model.safetensors")


def test_the_nodes_cache_as_nfs_does(slurm, home):
    def on(node, script):
        return subprocess.run(slurm.on(node, "sh", "-c", script), cwd=home, capture_output=True, text=True).stdout

    assert on("n2", "cat note || echo missing") == "missing\n"
    on("n1", "echo a > note")
    assert on("n2", "cat note || echo missing; ls | grep note; stat -c %s note") == "missing\nnote\n2\n"
    on("n1", "echo b >> note")
    assert on("n2", "stat -c %s note; cat note") == "2\na\nb\n"


def train_by_hand(slurm, home, *arguments):
    shared = {"NODES": "2", "MAIN_HOST": ADDRESSES["n1"], "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": INTERFACE}
    hosts = [
        subprocess.Popen(
            slurm.on(node, LAUNCH / "accelerate.sh", *arguments),
            env=slurm.environment | shared | {"NODE_RANK": str(rank)},
            cwd=home,
        )
        for rank, node in enumerate(ADDRESSES)
    ]
    assert [host.wait(timeout=300) for host in hosts] == [0, 0]


def test_a_warned_preempted_and_cancelled_job_equals_a_launch_by_hand_and_one_process(slurm, home, monkeypatch):
    (home / "slow.py").write_text(SLOW_PLUGIN)
    tree = tiny_run("shards", plugins=["slow.py"], optim={"schedule": "slow"}, train={"steps": 16, "micro_batch": 3})
    del tree["model"]["layout"]
    tree["data"] = {"mix": {"shards": 2, str(make_data(home / "other", seed=1)): 1}}  # the job waits for `shards`
    arm = ["qwen-7x4-adaln", *(f"{key}={json.dumps(value)}" for key, value in flatten(tree).items())]
    run, submit = (
        RunFolder(home / "runs/disturbed"),
        ("train", *arm, "run.dir=runs/disturbed", "--cluster=cluster.yaml"),
    )
    slurm.looped("data", "prepare", "recipe.yaml", "--cluster", "cluster.yaml", cwd=home)
    with ThreadPoolExecutor() as pool:
        at_once = "".join(pool.map(lambda _: slurm.looped(*submit, cwd=home), range(2)))
    (job,) = re.findall(r"Submitted job (\d+)", at_once)
    assert f"is already job {job}" in at_once
    (home / "slow.py").write_text("the queued job has its own copy")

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
    status = slurm.on("n2", sys.executable, "-m", "pipeline", "status")
    assert re.search("disturbed .* running", subprocess.check_output(status, cwd=home, text=True))
    assert f"Cancelled job {job}" in slurm.looped("cancel", "disturbed", cwd=home)
    (home / "slow.py").write_text(SLOW_PLUGIN)
    assert "Submitted job" in slurm.looped(*submit, cwd=home), "a cancelled job must not requeue"
    wait_until(lambda: not slurm.queue(), explain=lambda: logs(home))

    attempts = run.attempts()
    assert [each.outcome for each in attempts] == ["stopped", "stopped", "stopped", "finished"], logs(home)
    assert all("saved step" in each.reason for each in attempts[:3]), logs(home)
    assert [each.slurm_job for each in attempts[:3]] == [job] * 3
    assert [record["step"] for record in run.metrics()] == list(range(1, 17))
    assert read_manifest(home / "shards").train == read_manifest(home / "source/data").train

    train_by_hand(slurm, home, *arm, "run.dir=runs/undisturbed")
    torch.testing.assert_close(weights(run), weights(RunFolder(home / "runs/undisturbed")), atol=0, rtol=0)
    monkeypatch.chdir(home)
    config = load_config(arm[0], parse_overrides(arm[1:]))
    expected = train_plainly(config, [record["lr"] for record in run.metrics()]).model
    assert (config.model.time, {each.ranks for each in attempts}) == ("adaln", {2})
    torch.testing.assert_close(weights(run), dict(expected.named_parameters()), atol=1e-5, rtol=0)


def test_the_doctor_and_an_evaluation_as_jobs_in_a_container(slurm, home):
    use_a_container(slurm, home)
    tiny_model().save(home / "model", home / "source/data/tokenizer.json")
    slurm.looped("doctor", "--cluster", "cluster.yaml", cwd=home)
    slurm.looped("eval", "model", "--data=source/data", "--loops=3", "--out=eval", "--cluster=cluster.yaml", cwd=home)
    wait_until(lambda: not slurm.queue(), 600, lambda: logs(home))

    assert "All checks passed" in logs(home) and f"{slurm.root}/image/bin/python" in logs(home)
    ids = read_split(home / "source/data", "val")
    expected = F.cross_entropy(tiny_model()(ids, loops=3).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert read_scores(home / "eval")[0].value == pytest.approx(expected.item(), abs=1e-5)


def test_a_tuned_study_completes_in_a_container_though_one_arm_diverges(slurm, home):
    use_a_container(slurm, home)
    study = {
        "base": tiny_run("shards") | {"data.recipe": "recipe.yaml"},
        "arms": [{"name": "good", "tune": {"optim.lr": [3e-3]}}, {"name": "explodes", "optim.lr": 1e30}],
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
    assert {each.name.partition("-")[0] for each in home.glob("runs/jobs/*/*.log")} >= {"data", "tune", "report"}


def test_a_study_in_one_allocation_runs_on_both_its_nodes(slurm, home):
    arms = [{"name": "one"}, {"name": "other", "model.layout": "1x2"}]
    study = {"base": tiny_run("source/data"), "arms": arms, "evaluate": {"tasks": "none", "loops": 2}, "analyze": False}
    (home / "beside.yaml").write_text(json.dumps(study))
    command = f"--wrap={sys.executable} -m pipeline study beside.yaml --jobs=2"
    log = home.parent / "beside.log"  # Slurm would expand the % in `home`
    slurm.run("sbatch", "--wait", "--nodes=2", f"--output={log}", command, cwd=home, check=False)
    assert "2 runs at once on 2 nodes" in log.read_text()
    folder = StudyFolder.open(home / "runs/studies/beside")
    hosts = [attempt.host for member in folder.members for attempt in member.run.attempts()]
    assert hosts == ["n1", "n2"], log.read_text()
    assert set(pd.read_csv(folder.report / "all_scores.csv").arm) == {"one", "other"}


def test_cancel_stops_a_studys_jobs_and_no_others(slurm, home):
    (home / "closed.yaml").write_text(json.dumps(PROFILE | {"partition": "closed"}))  # where jobs only wait
    for name in ("first", "second"):
        arms = [{"name": "shared"}, {"name": name, "model.layout": f"1x{len(name)}"}]
        study = {"base": tiny_run("source/data"), "arms": arms, "evaluate": {"tasks": "none"}, "analyze": False}
        (home / f"{name}.yaml").write_text(json.dumps(study))
        slurm.looped("study", f"{name}.yaml", "--cluster=closed.yaml", cwd=home)
    slurm.run("sbatch", "--partition=closed", "--job-name=report-first", "--wrap=true")

    def queued():
        names = slurm.run("squeue", "--noheader", "--format=%j").split()
        return sorted(re.sub(r"(-[0-9a-f]{8}(-eval)?)?\.[0-9a-f]{6}$", "", name) for name in names)

    assert "the study 'second' is waiting for it" in slurm.looped("cancel", "first", cwd=home)
    of_second = [f"{stage}-qwen-{layout}" for stage in ("eval", "train") for layout in ("1+2x4+1", "1x6")]
    assert queued() == sorted([*of_second, "report-second", "report-first"])
    assert "Cancelled" not in slurm.run(
        sys.executable, "-m", "pipeline", "cancel", "data/second", cwd=home, check=False
    )
    slurm.looped("study", "second.yaml", "optim.lr=0.5", "--cluster=closed.yaml", cwd=home)  # which drops those runs
    slurm.looped("cancel", "runs/studies/second", cwd=home)
    assert queued() == ["report-first"]
    assert "is no study or run" in slurm.run(sys.executable, "-m", "pipeline", "cancel", "frist", cwd=home, check=False)
