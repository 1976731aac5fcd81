"""`looped train`: check everything, start the ranks through accelerate, and see them to the end."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from looped_common.bundled import LAUNCH
from looped_common.errors import UserError
from looped_common.files import write_text
from looped_common.processes import die_with_parent
from looped_common.progress import note, warn
from looped_common.yaml_files import dump_yaml
from pipeline.runtime.lock import WriterLock
from pipeline.runtime.provenance import SOURCE
from pipeline.runtime.ranks import free_port, one_node_environment
from pipeline.runtime.run_folder import Attempt, RunFolder
from pipeline.train.config import RunConfig
from pipeline.train.preflight import Job, preflight

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def check_job(config: RunConfig, ranks: int) -> Job:
    """Refuse bad input, and a run that something else is writing."""
    job = preflight(config, ranks)
    if job.run.lock.exists() and not job.run.is_finished():
        with WriterLock(job.run.lock):
            pass
    for caution in job.config.cautions():
        warn(caution)
    return job


def launch(job: Job, nproc: int, srun_nodes: int | None = None) -> Attempt:
    """Run one attempt with `nproc` ranks here, or on each of this Slurm job's nodes, and return how it ended."""
    earlier_attempts = len(job.run.attempts())
    # In the run's folder, since every node must see them; the name is this launch's own.
    stem = job.run.path / f".launch-{uuid.uuid4().hex[:8]}"
    config_file, stop_file = stem.with_suffix(".yaml"), stem.with_suffix(".stop")
    command = ["bash", str(LAUNCH / "accelerate.sh"), str(config_file)]
    if srun_nodes:
        command = ["srun", f"--nodes={srun_nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit", *command]
    environment = worker_environment(nproc, srun_nodes) | {"LOOPED_STOP_FILE": str(stop_file)}
    try:
        write_text(config_file, dump_yaml(job.config.model_dump()))
        # In a session of its own, Ctrl-C reaches only us.
        launcher = subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=die_with_parent)
        with _stopping_on_signals(stop_file, launcher):
            code = launcher.wait()
        asked_to_stop = stop_file.exists()
    finally:
        config_file.unlink(missing_ok=True)
        stop_file.unlink(missing_ok=True)
    return _conclude(job.run, earlier_attempts, code, asked_to_stop)


def worker_environment(nproc: int, srun_nodes: int | None = None) -> dict[str, str]:
    """The variables that launch/accelerate.sh reads."""
    several_nodes = (srun_nodes or 1) > 1
    environment = dict(os.environ) if several_nodes else one_node_environment(nproc)
    environment.pop("NODE_RANK", None)  # under srun, each node must take its own from Slurm
    if not srun_nodes:
        environment["NODE_RANK"] = "0"
    if not torch.cuda.is_available():
        environment["DS_ACCELERATOR"] = "cpu"
    return environment | {
        "PYTHON": sys.executable,
        # accelerate adds the working directory, which may hold other code under our names.
        "PYTHONPATH": os.pathsep.join(filter(None, (str(SOURCE), os.environ.get("PYTHONPATH")))),
        "NODES": str(srun_nodes or 1),
        "NPROC": str(nproc),
        "MAIN_HOST": os.environ.get("MAIN_HOST", socket.gethostname()) if several_nodes else "127.0.0.1",
        "MAIN_PORT": str(free_port()),
    }


@contextmanager
def _stopping_on_signals(stop_file: Path, launcher: subprocess.Popen[bytes]) -> Iterator[None]:
    """A signal becomes a file that rank 0 looks for at each step, since USR1 would kill the launcher."""

    def ask_to_stop(number: int, _: object) -> None:
        if number == signal.SIGINT and stop_file.exists():
            launcher.kill()
            return
        stop_file.touch()
        note("stopping: saving at the end of this step" + " (Ctrl-C again to quit now)" * (number == signal.SIGINT))

    previous = {number: signal.signal(number, ask_to_stop) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _conclude(run: RunFolder, earlier_attempts: int, code: int, asked_to_stop: bool) -> Attempt:
    if len(run.attempts()) == earlier_attempts:
        if asked_to_stop:
            raise KeyboardInterrupt
        raise UserError(f"{run.path}: the workers ended before training began (exit code {code}); see above")
    # These apply only if no rank lived to give its own reason.
    if asked_to_stop:
        run.end_attempt(earlier_attempts + 1, "stopped", "asked to stop, and killed before it could save")
    else:
        reason = f"a rank was killed or hung (exit code {code}); if memory ran out, lower train.micro_batch"
        run.end_attempt(earlier_attempts + 1, "failed", reason)
    return run.attempts()[earlier_attempts]
