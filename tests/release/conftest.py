import os
import shutil

import pytest

from tests.release import stored
from tests.release.many_configs import train_all


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working directory: what the release made, as a user finds it after moving it here."""
    monkeypatch.chdir(stored.unpack(tmp_path.resolve(), "data", "runs"))
    for name in [name for name in os.environ if name.startswith("MLFLOW_EXPERIMENT")]:
        monkeypatch.delenv(name)
    return tmp_path.resolve()


@pytest.fixture
def run(released):
    return released / "runs" / stored.recorded("run")["name"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """One launch: every golden case, and the released run again from its mid-way checkpoint, as `resumed`."""
    folder = stored.unpack(tmp_path_factory.mktemp("trained"), "data", "runs")
    golden, data, resumed = stored.recorded("golden"), folder / "data", folder / "resumed"
    shutil.copytree(folder / "runs" / stored.recorded("run")["name"], resumed)
    for name in ("model", "eval", "analysis", "checkpoints/step-0000016"):
        shutil.rmtree(resumed / name)
    cases = [stored.golden_command(folder, data, name, golden["base"] | case) for name, case in golden["cases"].items()]
    # A run's config.yaml names its folder and its data by absolute paths.
    train_all([[resumed / "config.yaml", f"run.dir={resumed}", f"data.path={data}"], *cases])
    return folder
