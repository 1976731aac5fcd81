"""Slurm's commands, and the sbatch templates of launch/ filled in. Every name and path is quoted on its way in."""

import getpass
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from looped_common.errors import UserError
from looped_common.progress import note
from looped_common.settings import LAUNCH
from pipeline.execute.profile import Resources

_ENDING_SECONDS = 180


def _slurm(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found; run this on a Slurm login node") from error
    if result.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


def submit(script: Path) -> str:
    return _slurm("sbatch", "--parsable", str(script)).partition(";")[0]


def queued_job(name: str) -> str | None:
    """The id of this user's waiting or running job of that name."""
    query = ("squeue", "--noheader", f"--user={getpass.getuser()}", f"--name={name}", "--format=%F %T")
    # One that is still saving may be cancelled or requeued, and only its end tells which.
    for waited in range(_ENDING_SECONDS):
        if "COMPLETING" not in (words := _slurm(*query).split()):
            return words[0] if words else None
        if not waited:
            note(f"Waiting for job {words[0]} to end")
        time.sleep(1)
    raise UserError(f"job {words[0]} is still ending; try again once `squeue` no longer lists it")


def queue() -> dict[str, str]:
    """The name of each of this user's jobs, by its id. An array counts as one."""
    lines = _slurm("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "--format=%F %j").splitlines()
    return {job: name for job, _, name in (line.partition(" ") for line in lines)}


def cancel(jobs: Iterable[str]) -> None:
    _slurm("scancel", "--quiet", *jobs)  # quiet: one may have ended by now


def first_node_address() -> str:
    """Where this allocation's ranks meet."""
    if "SLURM_JOB_NODELIST" not in os.environ:
        raise UserError("--nodes: works only inside a Slurm allocation; use --cluster to submit a job")
    node = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[0]
    return [*_slurm("sinfo", "--all", "--noheader", f"--nodes={node}", "--format=%o").split(), node][0]


def requeue_unless_cancelled() -> bool:
    """Put this job back in the queue, unless its owner cancelled it or Slurm has requeued it already."""
    job = os.environ["SLURM_JOB_ID"]
    facts = dict(re.findall(r"\b(JobState|Reason|PreemptTime|BatchFlag)=(\S+)", _slurm("scontrol", "show", "job", job)))
    was_evicted = facts.get("Reason") == "TimeLimit" or facts.get("PreemptTime", "None") != "None"
    if facts.get("BatchFlag") == "0" or not (facts.get("JobState") == "RUNNING" or was_evicted):
        return False
    _slurm("scontrol", "requeue", job)
    return True


Template = Literal["train", "ranks", "task"]
Options = Mapping[str, str | int | bool | None]


def resource_options(resources: Resources, tasks_per_node: int) -> Options:
    return {
        "account": resources.account,
        "partition": resources.partition,
        "qos": resources.qos,
        "nodes": resources.nodes,
        "ntasks-per-node": tasks_per_node,
        "cpus-per-task": max(resources.cpus // tasks_per_node, 1),
        "gpus-per-node": resources.gpus_per_node or None,
        "mem": resources.memory,
        "time": resources.time,
        **resources.options,
    }


def log_pattern(folder: Path, name: str) -> str:
    """Slurm reads % in a log's path as a placeholder."""
    return f"{str(folder / name).replace('%', '%%')}-%j.log"


def render(template: Template, options: Options, setup: Sequence[str], code: Path, arguments: Sequence[str]) -> str:
    """`arguments` are those of `looped`. An array's element is told its share with --part."""
    command = shlex.join([sys.executable, "-P", "-m", "pipeline", *arguments])
    if array := options.get("array"):
        command += f' --part "$SLURM_ARRAY_TASK_ID/{int(str(array).partition("-")[2]) + 1}"'
    environment = [
        "set -eo pipefail",
        *setup,
        f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}} # the code as it was submitted",
        "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
    ]
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    directives = [_directive(name, value) for name, value in given.items()]
    parts = {"directives": "\n".join(directives), "environment": "\n".join(environment), "command": command}
    return re.sub(r"\{\{(\w+)\}\}", lambda field: parts[field[1]], (LAUNCH / f"{template}.sbatch").read_text())


def _directive(name: str, value: str | int | bool | None) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    if re.search(r"[\\\x00-\x1f]", str(value)):
        raise UserError(f"sbatch --{name}: cannot hold a backslash or a line break, as {value!r} does; rename it")
    return f"#SBATCH --{name}={shlex.quote(str(value))}"
