"""Trains many configs in one launch, since a launch takes longer than all of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pipeline

SOURCE = Path(pipeline.__file__).parents[1]


def train_all(commands, worker=__name__):
    """Each command is a worker's arguments: a config, then overrides."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "WORKER": worker,
        "PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join([str(SOURCE), str(Path(__file__).parents[2])]),
        "MAIN_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        # The recorded numbers are a CPU's.
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    launch = ["bash", SOURCE / "launch/accelerate.sh", *("\n".join(map(str, each)) for each in commands)]
    result = subprocess.run(launch, env=environment, cwd=SOURCE, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-6000:]


if __name__ == "__main__":
    from pipeline.train.worker import main

    for command in sys.argv[1:]:
        sys.argv[1:] = command.split("\n")
        if code := main():
            os._exit(code)
    os._exit(0)
