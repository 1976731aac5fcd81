"""`looped train` and `looped status`, as a user meets them."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from looped_common.lock import WriterLock
from pipeline.execute import launch
from pipeline.runtime.devices import free_port
from pipeline.runtime.run_folder import RunFolder
from tests.commands import LOOPED, looped, refusal
from tests.shards import make_data, tiny_run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("train"))


@pytest.fixture
def config(data, tmp_path):
    (tmp_path / "run.yaml").write_text(json.dumps(tiny_run(data, tmp_path / "run")))
    return tmp_path / "run.yaml"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train.global_bacth=4"], "did you mean 'global_batch'"),
        (["model.layout=4*7"], "model.layout"),
        (["--nproc=4"], "6 sequences cannot be divided among 4 ranks"),
        (["--nproc=0"], "--nproc"),
        (["data.path=nowhere"], "nowhere: no such data folder"),
        (["model.vocab_size=50"], "token ids up to 96"),
        (["train.steps=1000"], "train.allow_repeats"),
        (["optim.lr=fast"], "optim.lr"),
        (["train.init_from=nowhere"], "nowhere"),
        (["train.profile=[3,2]"], "train.profile: takes the first and the last step"),
        (["train.profile=[10,12]"], "train.profile: starts at step 10, but the run has only 6"),
        (["--dry-run"], "needs --cluster"),
        (["--nodes=2", "--nproc=1"], "inside a Slurm allocation"),
    ],
)
def test_bad_input_is_one_line_before_any_worker(capsys, config, arguments, expected):
    assert expected in refusal(capsys, "train", config, *arguments)
    assert not (config.parent / "run").exists()


def test_a_missing_shard_is_named(capsys, config, data, tmp_path):
    shard = next((shutil.copytree(data, tmp_path / "copy") / "train").glob("*.tar"))
    shard.unlink()
    assert shard.name in refusal(capsys, "train", config, f"data.path={tmp_path / 'copy'}")


def test_a_second_writer_is_refused(capsys, config, tmp_path):
    with WriterLock(RunFolder(tmp_path / "run").lock):
        assert f"in use by process {os.getpid()}" in refusal(capsys, "train", config)


def test_a_launch_that_loses_to_ranks_started_by_hand_leaves_their_attempt_alone(capsys, config, tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "run")
    with ExitStack() as by_hand:

        def lose_the_race(*_):
            by_hand.enter_context(WriterLock(run.lock))
            run.begin_attempt(1, "cpu")
            return nullcontext()

        monkeypatch.setattr(launch.Placement, "command", lambda *_: ["false"])
        monkeypatch.setattr(launch, "mirroring", lose_the_race)  # which is called while the launcher starts
        assert looped("train", config) == 1
        assert "is in use by" in capsys.readouterr().err and run.state() == "running"


def descendants(pid):
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    return [each for child in children for each in (child, *descendants(child))]


def test_of_two_launches_one_wins_a_dead_rank_ends_the_job_and_ctrl_c_saves(capsys, config, tmp_path, monkeypatch):
    monkeypatch.setenv("MAIN_PORT", port := str(free_port()))
    endless = [config, "train.steps=1000000", "train.allow_repeats=true", "train.checkpoint_every=2"]
    run = RunFolder(tmp_path / "run")

    def interrupt(nproc, act, launches=1):
        before = max(run.checkpoint_steps(), default=0)
        command = [*LOOPED, "train", *endless, f"--nproc={nproc}"]
        with ExitStack() as stack:
            processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(launches)]
            for process in processes:
                stack.callback(stack.enter_context(process).kill)
            while max(run.checkpoint_steps(), default=0) == before:
                assert any(each.poll() is None for each in processes), processes[0].stderr.read()
                time.sleep(0.1)
            (winner,) = [each for each in processes if each.poll() is None]
            for loser in set(processes) - {winner}:
                (line,) = loser.stderr.read().splitlines()
                assert loser.returncode == 1 and f"is in use by process {winner.pid} on" in line
                assert (run.state(), len(run.attempts())) == ("running", 1)
            act(winner)
            # Far less than the 20 minutes after which a collective gives up.
            return winner.communicate(timeout=120)[1], winner.returncode

    def kill_rank_1(process):
        (pid,) = [pid for pid in descendants(process.pid) if b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes()]
        assert f"\0MASTER_PORT={port}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
        os.kill(pid, signal.SIGKILL)

    log, code = interrupt(2, kill_rank_1, launches=2)
    assert (code, run.state()) == (1, "failed"), log
    log, code = interrupt(1, lambda process: process.send_signal(signal.SIGINT))
    steps = [record["step"] for record in run.metrics()]
    assert (code, run.state(), steps) == (75, "stopped", list(range(1, run.checkpoint_steps()[-1] + 1))), log
    assert all(word in log for word in ("loss", "tokens/s", "MFU", "left")) and "\r" not in log

    assert looped("status", tmp_path) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in (f"{steps[-1]}/1,000,000", "failed: ", f"saved step {steps[-1]}"))
    assert "optim.lr: 0.003 -> 0.01" in refusal(capsys, "train", *endless, "optim.lr=0.01")
    other = make_data(tmp_path / "other", seed=1)
    assert "data.fingerprint" in refusal(capsys, "train", *endless, f"data.path={other}")
