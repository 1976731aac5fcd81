"""How the ranks of an evaluation or analysis end."""

import subprocess
import sys

import pytest

from pipeline.runtime.devices import free_port, one_node_environment
from tests.shards import make_data
from tests.tiny import tiny_model

# The first function to be registered is the last that Python runs.
RANK = """
import atexit, pathlib
threads = pathlib.Path("/proc/self/task")
atexit.register(lambda: print("threads:", *(each.read_text() for each in threads.glob("*/comm"))))
from pipeline.cli.main import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("command", ["eval", "analyze"])
def test_no_thread_of_gloo_outlives_python(tmp_path, command):
    """Such a thread aborts its rank now and then, and Slurm kills the first rank before it has written the results."""
    data = make_data(tmp_path / "source")
    tiny_model().save(tmp_path / "model", data / "tokenizer.json")
    group = one_node_environment(2) | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = [sys.executable, "-c", RANK, command, "model", f"--data={data}", "--sequences=2", "--out=out"]
    ranks = [
        subprocess.Popen(arguments, env=group | {"RANK": rank}, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    printed = [rank.communicate()[0] for rank in ranks]

    assert [rank.returncode for rank in ranks] == [0, 0]
    for threads in (each.partition("threads:")[2] for each in printed):
        assert "python" in threads and "gloo" not in threads
