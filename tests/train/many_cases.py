"""A worker that makes many attempts in one launch, since a launch takes longer than all of them."""

import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from looped_common.errors import UserError
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.config import build_config
from tests.cluster.private_slurm import wait_until


def launch_cases(folder, cases, nproc):
    """Each case has a `config`, and perhaps a fault. Returns the launcher's result."""
    from pipeline.execute.launch import Placement

    (folder / "cases.json").write_text(json.dumps(cases))
    environment = Placement(nproc).environment() | {"WORKER": __name__, "OMP_NUM_THREADS": "1"}
    command = Placement(nproc).command([str(folder / "cases.json")])
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def run_case(case, ranks):
    from pipeline.train import checkpoints, engine
    from pipeline.train.loop import run_attempt

    config = build_config([case["config"]], "case")
    run = RunFolder(Path(config.run.dir))
    if ranks.is_main and "copy_of" in case:
        shutil.copytree(case["copy_of"], run.path)
    if ranks.is_main and "flip_byte_in" in case:
        content = bytearray((run.path / case["flip_byte_in"]).read_bytes())
        content[-3] ^= 1
        (run.path / case["flip_byte_in"]).write_bytes(content)
    ranks.gather(None)
    steps_done, objective, save_file = 0, engine.measure, checkpoints.save_file

    def should_stop():
        nonlocal steps_done
        steps_done += 1
        return steps_done == case.get("stop_after") and ranks.rank == ranks.size - 1

    def faulty_objective(*arguments):
        if steps_done + 1 == case.get("out_of_memory_at"):
            torch.empty(2**60, dtype=torch.uint8)
        losses = objective(*arguments)
        poisoned = steps_done + 1 in case.get("nan_at", []) and ranks.rank == ranks.size - 1
        return {name: loss * torch.nan for name, loss in losses.items()} if poisoned else losses

    def faulty_save(tensors, path):
        step = int(path.parent.name.rpartition("-")[2])
        if step == case.get("slow_save_at"):  # it goes on only once training has, which it would wait for in vain
            wait_until(lambda: steps_done > step and step not in run.checkpoint_steps(), seconds=60)
        if step in (case.get("killed_saving"), case.get("disk_full_at")):
            path.write_bytes(b"half a file")
            if "killed_saving" in case:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(tensors, path)

    with (
        patch.object(engine, "measure", faulty_objective),
        patch.object(checkpoints, "save_file", faulty_save),
        patch.object(engine, "BUCKET_ELEMENTS", case.get("bucket", engine.BUCKET_ELEMENTS)),
    ):
        try:
            run_attempt(config, ranks, should_stop)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)


if __name__ == "__main__":
    from pipeline.train.worker import import_deepspeed

    import_deepspeed()
    from pipeline.train.engine import connect

    group = connect(timeout_minutes=2)
    for each in json.loads(Path(sys.argv[1]).read_text()):
        run_case(each, group)
        gc.freeze()  # DeepSpeed collects garbage at each start, which would walk every module again
    os._exit(0)
