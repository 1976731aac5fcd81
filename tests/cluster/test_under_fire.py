import json
import subprocess
import sys

import pytest

from pipeline.runtime.provenance import SOURCE


@pytest.mark.slow
def test_twenty_kills_and_changes_of_ranks_leave_no_trace():
    command = [sys.executable, "-m", "tests.cluster.under_fire", "--kills=20"]
    process = subprocess.run(command, cwd=SOURCE, capture_output=True, text=True, timeout=1200)
    assert process.returncode == 0, process.stderr[-6000:]
    result = json.loads(process.stdout.splitlines()[-1])
    assert sum(result["kills"].values()) == 20 and len(result["kills"]) == 4 and result["ranks"] == [1, 2, 3]
    # Ranks sum in another order. One wrong batch or lost momentum is a hundred times these.
    assert result["loss_error"] < 1e-4 and result["weight_error"] < 1e-4
