"""The stages as a researcher uses them: together, in a working folder, with real training."""

import os
import shutil

import pytest

from pipeline.tracking import sync
from pipeline.tracking.syncing import load_mlflow
from tests.together.trainers import Trainers


@pytest.fixture(scope="module")
def standing_trainers(tmp_path_factory):
    trainers = Trainers(tmp_path_factory.mktemp("trainers"))
    yield trainers
    trainers.close()


@pytest.fixture(autouse=True)
def trainers(standing_trainers, tmp_path, monkeypatch, no_pictures, in_this_process):
    """Pictures are left out, and MLflow is synced only on request. They take most of a tiny study's time."""
    monkeypatch.chdir(tmp_path)
    for module in ("study.stages", "execute.launch"):
        monkeypatch.setattr(f"pipeline.{module}.launch", standing_trainers.launch)
    monkeypatch.setattr("pipeline.tracking.try_sync", lambda _: None)
    standing_trainers.steps, standing_trainers.kill_after = [], None
    return standing_trainers


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from mlflow import MlflowClient

    MlflowClient(f"sqlite:///{(path := tmp_path_factory.mktemp('store') / 'empty.db')}")
    return path


@pytest.fixture
def synced(empty_store, monkeypatch):
    """Syncs a folder of runs, and reads its store."""
    monkeypatch.setattr(os, "environ", {key: each for key, each in os.environ.items() if key != "SLURM_JOB_ID"})
    load_mlflow()
    from tests.tracking.reading import Reader

    def read(runs):
        if not (runs / "mlflow.db").exists():
            shutil.copy(empty_store, runs / "mlflow.db")
        sync(runs)
        return Reader(runs.absolute() / "mlflow.db")

    return read
