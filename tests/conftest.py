import os
from pathlib import Path

import pytest

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "true")
os.environ.pop("MLFLOW_TRACKING_URI", None)
LONGEST = ("tests/cluster/", "tests/test_install.py", "tests/train/test_engine.py", "tests/cli/", "tests/release/")


@pytest.fixture(scope="session")
def real_data():
    """The folder with real FineWeb-Edu text (corpus/) and the tasks (tasks/)."""
    if not os.environ.get("LOOPED_TEST_DATA"):
        pytest.skip("LOOPED_TEST_DATA is not set")
    return Path(os.environ["LOOPED_TEST_DATA"]).resolve()


def missing_tool(reason):
    """Skip, unless LOOPED_TEST_REQUIRE_TOOLS says that the tool must be there."""
    (pytest.fail if os.environ.get("LOOPED_TEST_REQUIRE_TOOLS") else pytest.skip)(reason)


def pytest_collection_modifyitems(items):
    """The longest files first, so that no xdist worker is left alone with one at the end."""
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONGEST])
