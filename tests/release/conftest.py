import json
import os
import shutil

import pytest

from tests.release import stored
from tests.release.many_configs import train_all
from tests.release.stored import RELEASES, V1, V2


def move_in(release, folder, monkeypatch):
    """The working directory becomes what the release made, as a user finds it after moving it here."""
    monkeypatch.chdir(release.unpack(folder.resolve(), "data", "runs"))
    for name in [name for name in os.environ if name.startswith("MLFLOW_EXPERIMENT")]:
        monkeypatch.delenv(name)
    return folder.resolve()


@pytest.fixture
def released(tmp_path, monkeypatch):
    return move_in(V1, tmp_path, monkeypatch)


@pytest.fixture
def released_v2(tmp_path, monkeypatch, no_pictures):
    return move_in(V2, tmp_path, monkeypatch)


@pytest.fixture
def run(released):
    return released / "runs" / V1.recorded("run")["name"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """One launch: each release's golden cases, and one of its runs again from a checkpoint, as `resumed`."""
    folders = {release: release.unpack(tmp_path_factory.mktemp("trained"), "data", "runs") for release in RELEASES}
    commands = []
    for release, folder in folders.items():
        golden = release.recorded("golden")
        for name, case in golden["cases"].items():
            commands.append(stored.golden_command(folder, folder / "data", name, golden["base"] | case))

    # A run's config.yaml names its folder and its data by absolute paths.
    resumed = shutil.copytree(folders[V1] / "runs" / V1.recorded("run")["name"], folders[V1] / "resumed")
    for name in ("model", "eval", "analysis", "checkpoints/step-0000016"):
        shutil.rmtree(resumed / name)
    commands.append([resumed / "config.yaml", f"run.dir={resumed}", f"data.path={folders[V1] / 'data'}"])
    resumed = shutil.copytree(folders[V2] / "runs/cut", folders[V2] / "resumed")
    mix = {str(folders[V2] / "data/web"): 0.75, str(folders[V2] / "data/answers"): 0.25}
    commands.append([resumed / "config.yaml", f"run.dir={resumed}", f"data.mix={json.dumps(mix)}"])
    train_all(commands)
    return folders
