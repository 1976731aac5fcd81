"""Slurm's commands."""

import getpass
import os
import re
import subprocess
import time
from pathlib import Path

from looped_common.errors import UserError
from looped_common.progress import note

_ENDING_SECONDS = 180


def _slurm(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found; run this on a Slurm login node, or try --dry-run") from error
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
