import os
import shutil

import pytest

from pipeline.tracking.syncing import load_mlflow
from tests.shards import make_data


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """Outside the checkout and any Slurm job. MLflow's settings do not leak into other tests."""
    monkeypatch.chdir(tmp_path)
    before = set(os.environ)
    for name in ("SLURM_JOB_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    load_mlflow()
    yield
    for name in set(os.environ) - before:
        if name.startswith("MLFLOW_"):
            del os.environ[name]


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("tracking-data"))


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating one takes seconds, so most tests start from a copy."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("tracking-store") / "empty.db"
    MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def runs(tmp_path, empty_database):
    """./runs, with an empty store."""
    (tmp_path / "runs").mkdir()
    shutil.copy(empty_database, tmp_path / "runs" / "mlflow.db")
    return tmp_path / "runs"


@pytest.fixture
def store(runs):
    from tests.tracking.reading import Reader

    return Reader(runs / "mlflow.db")
