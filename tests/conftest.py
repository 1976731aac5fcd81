import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from looped_common.processes import collect_garbage_rarely

collect_garbage_rarely()
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "true")
os.environ.pop("MLFLOW_TRACKING_URI", None)
LONGEST = ("tests/cluster/", "tests/test_install.py", "tests/train/test_engine.py", "tests/cli/", "tests/release/")


@pytest.fixture(scope="session", autouse=True)
def separate_stores(tmp_path_factory):
    """With the sticky bit, an MLflow store that one test leaves beside its folder does not claim later tests' runs."""
    tmp_path_factory.getbasetemp().chmod(0o1700)


@pytest.fixture(scope="session")
def real_data():
    """The folder with real FineWeb-Edu text (corpus/) and the tasks (tasks/)."""
    if not os.environ.get("LOOPED_TEST_DATA"):
        pytest.skip("LOOPED_TEST_DATA is not set")
    return Path(os.environ["LOOPED_TEST_DATA"]).resolve()


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes most of a tiny evaluation's, analysis's or report's time."""
    monkeypatch.setattr("pipeline.evaluate.figures.save_figure", lambda _, path: path.touch())
    monkeypatch.setattr("pipeline.analyze.run.draw", lambda analyses: {})
    monkeypatch.setattr("pipeline.study.report._save_pictures", lambda *_: {})


@pytest.fixture
def in_this_process(monkeypatch):
    """Studies do their runs here, where a test can stand in for a stage. Nothing is mirrored."""
    from pipeline.execute.launch import Placement
    from pipeline.study.stages import run_here, try_stage
    from pipeline.study.workers import Workers

    def run(workers, runs):
        for each in runs:
            try_stage(each, partial(run_here, each, Placement(workers.sharing.nproc)))
            yield each

    monkeypatch.setattr(Workers, "run", run)
    monkeypatch.setattr("pipeline.study.running.mirroring_study", nullcontext)


def missing_tool(reason):
    """Skip, unless LOOPED_TEST_REQUIRE_TOOLS says that the tool must be there."""
    (pytest.fail if os.environ.get("LOOPED_TEST_REQUIRE_TOOLS") else pytest.skip)(reason)


def pytest_collection_modifyitems(items):
    """The longest files first, so that no xdist worker is left alone with one at the end."""
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONGEST])
