"""Starting the ranks through accelerate, and waiting for them to end."""

import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch

from looped_common.errors import UserError
from looped_common.files import write_text
from looped_common.limits import PROCESSES, check_limit
from looped_common.lock import WriterLock
from looped_common.processes import die_with_parent
from looped_common.progress import note, warn
from looped_common.settings import LAUNCH
from looped_common.yaml_files import dump_yaml
from pipeline.execute.forked import ForkedRanks
from pipeline.execute.slurm import first_node_address
from pipeline.runtime.devices import free_port, one_node_environment, process_count
from pipeline.runtime.provenance import with_our_code
from pipeline.runtime.run_folder import Attempt, RunFolder
from pipeline.tracking import mirroring
from pipeline.train.config import RunConfig
from pipeline.train.job import Job, preflight

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_WORKER = "pipeline.train.worker"
Launcher = subprocess.Popen[bytes] | ForkedRanks


@dataclass(frozen=True)
class Placement:
    """`nproc` ranks on each of `nodes` nodes. Without `nodes`, they run on this machine."""

    nproc: int
    nodes: int | None = None
    node: int | None = None  # this node's number, if a job started this command on each node; None calls srun
    threads: int | None = None  # if set, the ranks are forks of this process, each with so many threads

    @classmethod
    def from_options(cls, nproc: int | None, nodes: int | None) -> "Placement":
        check_limit("--nproc", nproc or 1, PROCESSES)
        if nodes is None:
            return cls(process_count(nproc))
        if (node := os.environ.get("LOOPED_NODE")) is None:
            first_node_address()
        # The shell of an allocation may be on a login node, whose GPUs say nothing of the nodes'.
        if nproc is None or min(nproc, nodes) < 1:
            raise UserError("--nodes: needs --nproc, the processes on each node, and both must be 1 or more")
        return cls(nproc, nodes, None if node is None else int(node))

    @property
    def ranks(self) -> int:
        return self.nproc * (self.nodes or 1)

    @property
    def calls_srun(self) -> bool:
        return self.nodes is not None and self.node is None

    def command(self, arguments: Sequence[str]) -> list[str]:
        # A site's SBATCH_EXPORT=NONE would otherwise pass down to srun, and the ranks would lose the environment.
        srun = ["srun", "--export=ALL", f"--nodes={self.nodes}", f"--ntasks={self.nodes}", "--ntasks-per-node=1"]
        here = ["bash", str(LAUNCH / "accelerate.sh"), *arguments]
        return [*srun, "--kill-on-bad-exit", *here] if self.calls_srun else here

    def environment(self) -> dict[str, str]:
        """The variables that launch/accelerate.sh reads."""
        several_nodes = (self.nodes or 1) > 1
        environment = dict(os.environ) if several_nodes else one_node_environment(self.nproc)
        environment.pop("NODE_RANK", None)  # under our srun, each node takes its own from Slurm
        if not self.calls_srun:
            environment["NODE_RANK"] = str(self.node or 0)
            if not torch.cuda.is_available():
                environment["DS_ACCELERATOR"] = "cpu"
        # accelerate adds the working directory to the path, which may hold other code under our names.
        return with_our_code(environment) | {
            "PYTHON": sys.executable,
            "NODES": str(self.nodes or 1),
            "NPROC": str(self.nproc),
            "MAIN_HOST": os.environ.get("MAIN_HOST") or first_node_address() if several_nodes else "127.0.0.1",
            "MAIN_PORT": os.environ.get("MAIN_PORT") or str(free_port()),
        }


def join_as_later_node(placement: Placement, arguments: Sequence[str]) -> NoReturn:
    """Become this node's launcher. The first node checks the run, holds it, and says how the attempt ended."""
    os.execvpe("bash", placement.command(arguments), placement.environment() | {"WORKER": _WORKER})


def check_job(config: RunConfig, ranks: int) -> Job:
    """Refuse bad input before any rank starts."""
    job = preflight(config, ranks)
    for caution in job.config.cautions():
        warn(caution)
    return job


def launch(job: Job, placement: Placement, mirror: bool = True) -> Attempt:
    """Make one attempt at the run, and return how it ended. If another command has the run, say so and leave it."""
    with WriterLock(job.run.launch_lock):
        _check_no_rank_writes(job.run)
        return _launch(job, placement, mirror)


def _check_no_rank_writes(run: RunFolder) -> None:
    """Ranks that were started by hand, with launch/accelerate.sh, hold only the run's writer lock."""
    with WriterLock(run.lock):
        pass


def _launch(job: Job, placement: Placement, mirror: bool) -> Attempt:
    earlier_attempts = len(job.run.attempts())
    # These files go in the run's folder, since every node must see them, under a name unique to this launch.
    stem = job.run.path / f".launch-{uuid.uuid4().hex[:8]}"
    config_file, stop_file = stem.with_suffix(".yaml"), stem.with_suffix(".stop")
    if placement.node is not None:  # the batch script also creates the stop file
        stop_file = Path(os.environ["LOOPED_STOP_FILE"])
    environment = placement.environment() | {"WORKER": _WORKER, "LOOPED_STOP_FILE": str(stop_file)}
    try:
        write_text(config_file, dump_yaml(job.config.model_dump()))
        launcher = _start(placement, config_file, environment)
        with _stopping_on_signals(stop_file, launcher), mirroring(job.run.path) if mirror else nullcontext():
            code = launcher.wait()
            return _conclude(job.run, earlier_attempts, code, stop_file.exists())
    finally:
        config_file.unlink(missing_ok=True)
        stop_file.unlink(missing_ok=True)


def _start(placement: Placement, config: Path, environment: dict[str, str]) -> Launcher:
    if placement.threads:
        return ForkedRanks(config, environment, placement.nproc, placement.threads)
    # The launcher gets its own process session, so that Ctrl-C reaches only us.
    command = placement.command([str(config)])
    return subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=die_with_parent)


@contextmanager
def _stopping_on_signals(stop_file: Path, launcher: Launcher) -> Iterator[None]:
    """A signal becomes a file that rank 0 looks for at each step, since USR1 would kill the launcher."""

    def ask_to_stop(number: int, _: object) -> None:
        if number == signal.SIGINT and stop_file.exists():
            launcher.kill()
            return
        stop_file.touch()
        again = " (Ctrl-C again to quit now)"
        note("stopping: saving at the end of this step" + (again if number == signal.SIGINT else ""))

    previous = {number: signal.signal(number, ask_to_stop) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _conclude(run: RunFolder, earlier_attempts: int, code: int, asked_to_stop: bool) -> Attempt:
    attempts = run.attempts()
    if len(attempts) == earlier_attempts:
        if attempts and run.is_finished():
            return replace(attempts[-1], outcome="finished", reason="it was already finished")
        if asked_to_stop:
            raise KeyboardInterrupt
        raise UserError(f"{run.path}: the workers ended before training began (exit code {code}); see above")
    if attempts[-1].outcome:
        return attempts[-1]
    # No rank lived to give its own reason.
    if asked_to_stop:
        run.end_attempt(len(attempts), "stopped", "asked to stop, and killed before it could save")
    else:
        _check_no_rank_writes(run)  # if other ranks are writing, the attempt is theirs and ours never began
        reason = f"a rank was killed or hung (exit code {code}); if memory ran out, lower train.micro_batch"
        run.end_attempt(len(attempts), "failed", reason)
    return run.attempts()[-1]
