import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from looped_common.errors import UserError
from looped_common.yaml_files import dump_yaml
from pipeline.runtime.devices import free_port
from pipeline.runtime.run_folder import RunFolder
from pipeline.tracking import mirroring, sync
from tests.shards import tiny_run
from tests.tracking.folders import evaluate_run, evaluated, finish, lineage, resume, start_run, take_steps
from tests.tracking.reading import Reader, losses
from tests.tracking.server import mlflow_server, wait_for


@pytest.fixture
def database(tmp_path, empty_database):
    return shutil.copy(empty_database, tmp_path / "server.db")


@pytest.fixture
def port(monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
    return port


def test_a_server_that_is_restarted_in_mid_run_ends_with_the_files(database, port, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a server is written to from jobs too
    run, store = start_run(tmp_path / "arm", data, steps=30), Reader(f"http://127.0.0.1:{port}")
    with ExitStack() as second_server:
        with mirroring(run.path, interval=0.5):
            with mlflow_server(database, port):
                take_steps(run, range(1, 11))
                wait_for(lambda: store.runs("metrics.loss = 0.1 and tags.`looped.attempts` = '1'"))
                evaluated(tmp_path / "early", run.checkpoint(5), lineage(run, 5), {4: 0.5})
                sync(tmp_path / "early")
                store.client.set_tag(store.run("arm").info.run_id, "mlflow.note.content", "my note")
                store.client.update_run(store.run("arm").info.run_id, name="mine")

            with pytest.raises(UserError, match=f"MLflow at http://127.0.0.1:{port} cannot be reached") as refusal:
                sync(run.path)
            assert "secret" not in str(refusal.value)
            resume(run, 5)
            take_steps(run, range(6, 21), offset=1)

            server = second_server.enter_context(mlflow_server(database, port))
            wait_for(lambda: store.runs("metrics.loss = 1.05 and tags.`looped.attempts` = '2'"))
            os.killpg(server.pid, signal.SIGSTOP)
            take_steps(run, range(21, 31), offset=1)
            evaluate_run(finish(run), {4: 0.5})
        [warning] = capsys.readouterr().err.splitlines()
        assert "more than 5 s" in warning and "looped sync" in warning

        os.killpg(server.pid, signal.SIGCONT)
        sync(run.path)
        mine = store.run("mine")
        assert store.history("mine") == losses(range(1, 6)) + losses(range(6, 31), offset=1)
        assert (mine.info.status, mine.data.tags["mlflow.note.content"]) == ("FINISHED", "my note")
        assert len(store.runs()) == 1 + len(store.runs(f"tags.`mlflow.parentRunId` = '{mine.info.run_id}'")) == 2
        evaluate_run(run, {4: 0.5, 8: 0.25})
        sync(run.path)
        assert store.history("mine", "eval/overall") == [(10, 0.5), (18, 0.25)]
        assert ",8,18," in store.artifact("mine", "eval/scores.csv", tmp_path)
        assert list((tmp_path / "served").rglob("scores.csv"))
        assert "nothing had changed" in sync(run.path)
    assert not (tmp_path / "mlflow.db").exists()


@pytest.mark.slow
def test_training_outlives_a_dead_server_and_loses_no_step(port, runs, store, data, monkeypatch):
    run = RunFolder(runs / "arm")
    Path("run.yaml").write_text(dump_yaml(tiny_run(data, run.path)))
    command = [sys.executable, "-m", "pipeline", "train", "run.yaml", "train.steps=4"]
    log = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    assert "`looped sync`" in log and "secret" not in log

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    sync(run.path)
    rows = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    for key in ("loss", "lr", "grad_norm"):
        assert store.history("arm", key) == [(step, rows[step - 1][key]) for step in range(1, 5)]
    assert store.run("arm").info.status == "FINISHED"
