import os
from pathlib import Path

import pytest

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "true")
os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def real_data():
    """The folder with real FineWeb-Edu text (corpus/) and the tasks (tasks/)."""
    if not os.environ.get("LOOPED_TEST_DATA"):
        pytest.skip("LOOPED_TEST_DATA is not set")
    return Path(os.environ["LOOPED_TEST_DATA"]).resolve()
