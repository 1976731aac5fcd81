"""Runs side by side, in real workers."""

import json
import os
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from looped_common.errors import UserError
from pipeline.runtime.provenance import with_our_code
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.sharing import choose_sharing
from tests.cluster.private_slurm import wait_until
from tests.commands import LOOPED, looped

# Training waits while a file is there, and one arm kills its process.
PLUGIN = """
import os, pathlib, time
from pipeline.extend import SCHEDULES, Schedule

@SCHEDULES.add("held")
class Held(Schedule):
    def shape(self, step):
        time.sleep(0.5 * ("RANK" in os.environ and pathlib.Path("hold").exists()))
        return 1 / step

@SCHEDULES.add("fatal")
class Fatal(Schedule):
    def shape(self, step):
        return os.kill(os.getppid(), 9) if "RANK" in os.environ else 1
"""


def test_an_interrupted_and_a_killed_study_go_on_to_the_weights_of_looped_train(
    write_study, tmp_path, without_pictures
):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    held = {"optim.schedule": "held", "train.steps": 60, "train.allow_repeats": True, "model.layout": "1x2"}
    arms = [held | {"name": "a"}, held | {"name": "b", "model.time": "loop_gate"}]
    arms.append(held | {"name": "fatal", "optim.schedule": "fatal"})
    write_study(arms=arms, plugins=["plugin.py"], evaluate={"tasks": "none", "loops": 2})

    def steps():
        return sorted(len(path.read_text().splitlines()) for path in tmp_path.glob("runs/*/metrics.jsonl"))

    (tmp_path / "hold").touch()
    for how in (signal.SIGINT, signal.SIGKILL):
        before = steps() or [0, 0]
        command = ["env", "--default-signal=INT", *LOOPED, "study", "mine.yaml", "--jobs=2"]
        with subprocess.Popen(command, env=with_our_code(os.environ)) as study:
            wait_until(lambda: (len(steps()) == 2 and min(steps()) > max(before)) or study.poll() is not None)  # noqa: B023
            family = psutil.Process(study.pid).children(recursive=True)
            study.send_signal(how)
        assert study.returncode and len(family) >= 6
        alive = psutil.wait_procs(family, timeout=3)[1]
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        runs = [member.run for member in StudyFolder.open(tmp_path / "runs/studies/mine").members]
        ended = "stopped" if how == signal.SIGINT else "killed"
        assert [run.state() for run in runs] == [ended, ended, "not started"]

    (tmp_path / "hold").unlink()
    assert looped("study", "mine.yaml", "--jobs=2") == 1
    a, b, fatal = StudyFolder.open(tmp_path / "runs/studies/mine").members
    assert (a.error, b.error) == (None, None) and "ended with code -9" in fatal.error
    assert (b.evaluation / "scores.csv").is_file() and len(b.run.attempts()) == 3

    (tmp_path / "alone.yaml").write_text(json.dumps(b.run.config() | {"run": {"dir": "alone"}}))
    assert looped("train", "alone.yaml") == 0
    ours, alone = (load_file(path / "model/model.safetensors") for path in (b.run.path, tmp_path / "alone"))
    assert all(torch.equal(ours[name], alone[name]) for name in alone)


def test_a_stop_that_comes_while_the_workers_start_is_not_lost(write_study, tmp_path):
    write_study(arms=[{}])
    command, environment = [*LOOPED, "study", "mine.yaml"], with_our_code(os.environ)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as study:
        next(line for line in study.stderr if line.startswith("=="))
        study.terminate()
        study.communicate()
    assert study.returncode and not [*tmp_path.glob("runs/*/metrics.jsonl")]


def shared(monkeypatch, name, cores=2, gpus=0, memory=64e9, jobs=None, nproc=None, **changes):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("pipeline.study.sharing.core_count", lambda: cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=memory))
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    found = choose_sharing(load_study(name, changes), jobs, nproc)
    return found.jobs, found.nproc, found.threads


def test_what_fits_is_chosen(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert shared(monkeypatch, "depth") == (2, 1, 1)
    assert shared(monkeypatch, "depth", jobs=1) == (1, 1, 2)
    assert shared(monkeypatch, "depth", nproc=2) == (1, 2, 1)
    assert shared(monkeypatch, "depth", memory=2e9) == (1, 1, 2)
    assert shared(monkeypatch, "depth", cores=64, gpus=8) == (8, 1, 8)
    assert shared(monkeypatch, "allocation", cores=64, gpus=8) == (1, 8, 8)
    assert shared(monkeypatch, "allocation", cores=64, gpus=8, jobs=2) == (2, 4, 8)
    with pytest.raises(UserError, match="at most 4 runs fit on the 8 GPUs"):
        shared(monkeypatch, "depth", gpus=8, jobs=5, nproc=2)
