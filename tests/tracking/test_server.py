import json
import os
import shutil
import signal
import sys

import pytest

from looped_common.errors import UserError
from looped_common.yaml_files import dump_yaml
from pipeline.devices import free_port
from pipeline.runs.run_folder import RunFolder
from pipeline.tracking import mirroring, sync, try_sync
from tests.shards import tiny_run
from tests.tracking.folders import evaluate_run, finish, start_run, take_steps
from tests.tracking.reading import Reader, losses
from tests.tracking.server import mlflow_server, process_group, wait_for


@pytest.fixture
def database(tmp_path, empty_database):
    return shutil.copy(empty_database, tmp_path / "server.db")


@pytest.fixture
def port(monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
    return port


def test_a_server_that_hangs_and_then_dies_loses_no_step(database, port, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a server is written to from jobs too
    run, store = start_run(tmp_path / "arm", data, steps=30), Reader(f"http://127.0.0.1:{port}")
    with mlflow_server(database, port) as server:
        with mirroring(run.path, interval=0.2):
            take_steps(run, range(1, 11), save=True)
            wait_for(lambda: store.runs("metrics.loss = 0.1"))
            os.killpg(server.pid, signal.SIGSTOP)
            take_steps(run, range(11, 31), save=True)
            evaluate_run(finish(run), {4: 0.5})
        [warning] = capsys.readouterr().err.splitlines()
        assert "more than 5 s" in warning and "looped sync" in warning

        os.killpg(server.pid, signal.SIGCONT)
        sync(run.path)
        assert (store.history("arm"), store.run("arm").info.status) == (losses(range(1, 31)), "FINISHED")
        evaluate_run(run, {4: 0.5, 8: 0.25})
        sync(run.path)
        assert store.history("arm", "eval/overall") == [(10, 0.5), (18, 0.25)]
        assert ",8,18," in store.artifact("arm", "eval/scores.csv", tmp_path)
        assert "nothing had changed" in sync(run.path)

    with pytest.raises(UserError, match=f"MLflow at http://127.0.0.1:{port} cannot be reached"):
        sync(run.path)
    capsys.readouterr()  # the download's progress bar
    try_sync(run.path)
    [warning] = capsys.readouterr().err.splitlines()
    assert "cannot be reached" in warning and "looped sync" in warning and "secret" not in warning
    assert not (tmp_path / "mlflow.db").exists()


@pytest.mark.slow
def test_training_outlives_its_server(database, port, data, tmp_path):
    run, store, steps = RunFolder(tmp_path / "arm"), Reader(f"http://127.0.0.1:{port}"), 60
    (tmp_path / "run.yaml").write_text(dump_yaml(tiny_run(data, run.path)))
    command = [
        sys.executable,
        "-m",
        "pipeline",
        "train",
        "run.yaml",
        f"train.steps={steps}",
        "train.checkpoint_every=5",
    ]

    with (
        mlflow_server(database, port) as server,
        (tmp_path / "log").open("w") as log,
        process_group(command, stderr=log) as training,
    ):
        wait_for(lambda: run.checkpoint_steps() or training.poll() is not None)
        # The rank stands still while the server takes the first steps, so that training cannot end first.
        rank = json.loads(run.lock.read_text())["pid"]
        os.kill(rank, signal.SIGSTOP)
        try:
            wait_for(lambda: store.runs("metrics.loss > 0"))
            assert 0 < len(store.history("arm")) < steps
            os.killpg(server.pid, signal.SIGKILL)
        finally:
            os.kill(rank, signal.SIGCONT)
        assert training.wait() == 0
    assert "`looped sync`" in (tmp_path / "log").read_text()

    with mlflow_server(database, port):
        sync(run.path)
        rows = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
        for key in ("loss", "lr", "grad_norm"):
            assert store.history("arm", key) == [(step, rows[step - 1][key]) for step in range(1, steps + 1)]
        assert store.run("arm").info.status == "FINISHED"
