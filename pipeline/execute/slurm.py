"""Slurm's commands, and the sbatch templates of launch/ filled in. Every name and path is quoted on its way in."""

import base64
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

from looped_common.errors import UserError
from looped_common.files import read_text
from looped_common.progress import note
from looped_common.settings import LAUNCH
from pipeline.execute.profile import Resources
from pipeline.runtime.provenance import SOURCE

_ENDING_SECONDS = 180
_SCRIPTS = {"submit.sh": "sbatch", "requeue.sh": "scontrol"}  # the command that each one calls
# Shell code that sets the ranks' rendezvous address and port.
_RENDEZVOUS = """\
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=${MAIN_HOST:-$(sinfo --all --noheader --nodes="$first" --format=%o)}
export MAIN_HOST=${address:-$first}
port=${MAIN_PORT:-$((10000 + SLURM_JOB_ID % 20000))}"""


def _slurm(*command: str) -> str:
    name = _SCRIPTS[Path(command[1]).name] if command[0] == "bash" else command[0]
    if mark := os.environ.get("LOOPED_RELAY"):  # launch/relay.sbatch runs the command, outside any container
        print(mark, shlex.join(command), flush=True)
        code, _, output = sys.stdin.readline().partition(" ")
        if code != "0":
            raise UserError(f"{name} failed; the job's log says why")
        return base64.b64decode(output).decode().strip()
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise UserError(f"{name} was not found; run this on a Slurm login node") from error
    if result.returncode:
        raise UserError(f"{name} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


def submit(script: Path) -> str:
    """The script's directives go on the command line too, where they outrank any SBATCH_* variable."""
    directives = takewhile(lambda line: line.startswith("#SBATCH "), read_text(script).split("\n")[1:])
    options = [shlex.split(line)[1] for line in directives]
    return _slurm("bash", str(LAUNCH / "submit.sh"), *options, str(script)).partition(";")[0]


def queued_job(name: str) -> str | None:
    """The id of this user's waiting or running job of that name."""
    query = ("squeue", "--noheader", "--me", f"--name={name}", "--format=%F %T")
    # A job that is still saving may end up cancelled or requeued, so wait to see which.
    for waited in range(_ENDING_SECONDS):
        if "COMPLETING" not in (words := _slurm(*query).split()):
            return words[0] if words else None
        if not waited:
            note(f"Waiting for job {words[0]} to end")
        time.sleep(1)
    raise UserError(f"job {words[0]} is still ending; try again once `squeue` no longer lists it")


def queue() -> dict[str, str]:
    """The name of each of this user's jobs, by its id. An array counts as one."""
    lines = _slurm("squeue", "--noheader", "--all", "--me", "--format=%F %j").splitlines()
    return {job: name for job, _, name in (line.partition(" ") for line in lines)}


def cancel(jobs: Iterable[str]) -> None:
    _slurm("scancel", "--quiet", *jobs)  # quiet: a job may have ended by now


def first_node_address() -> str:
    """The rendezvous address of this allocation's ranks."""
    if "SLURM_JOB_NODELIST" not in os.environ:
        raise UserError("--nodes: works only inside a Slurm allocation; use --cluster to submit a job")
    node = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[0]
    return [*_slurm("sinfo", "--all", "--noheader", f"--nodes={node}", "--format=%o").split(), node][0]


def requeue_unless_cancelled() -> None:
    """Requeue a batch script of the user's own. Looped's scripts run launch/requeue.sh themselves."""
    if news := _slurm("bash", str(LAUNCH / "requeue.sh")):
        note(news)


Template = Literal["nodes", "ranks", "task", "relay"]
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


def render(
    template: Template,
    options: Options,
    setup: Sequence[str],
    resources: Resources,
    code: Path,
    arguments: Sequence[str],
) -> str:
    """A script that runs `looped ARGUMENTS` from the frozen `code`. An array's element is told its share with --part.

    The script itself needs only bash and Slurm. Each of its tasks runs inside the profile's wrapper.
    """
    launch = code / LAUNCH.relative_to(SOURCE)
    python = resources.python or ("python" if resources.is_wrapped else sys.executable)
    looped = shlex.join([python, "-P", str(launch / "task.py"), str(code), *arguments])
    task = " ".join(filter(None, (shlex.join(["bash", str(launch / "task.sh")]), resources.wrapper_line, looped)))
    if array := options.get("array"):
        task += f' --part "$SLURM_ARRAY_TASK_ID/{int(str(array).partition("-")[2]) + 1}"'
    environment = ["set -eo pipefail", *setup, "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK LOOPED_WORKDIR=$PWD"]
    if resources.wrapper:  # a wrapper that is no container, such as numactl, must find this virtual environment
        folder = shlex.quote(str(Path(sys.executable).parent))
        environment.append(f"[[ ! -f {folder}/../pyvenv.cfg ]] || export PATH={folder}:$PATH")
    if resources.is_wrapped:  # NVIDIA's images ask for every GPU, which fails on a node that has none
        environment.append("[[ -e /dev/nvidiactl ]] || export NVIDIA_VISIBLE_DEVICES=void")
    parts = {
        "directives": "\n".join(f"#SBATCH {option}" for option in _spelled("sbatch", options)),
        "environment": "\n".join(environment),
        "meeting": _RENDEZVOUS,
        # A site's SBATCH_EXPORT=NONE would otherwise pass down to srun, and the tasks would lose the environment.
        "srun": " ".join(["srun", "--export=ALL", *_spelled("srun", resources.srun_options)]),
        "task": task,
        "folder": shlex.quote(str(code.parent)),
        "launch": shlex.quote(str(launch)),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda field: parts[field[1]], (LAUNCH / f"{template}.sbatch").read_text())


def _spelled(command: str, options: Options) -> Iterator[str]:
    for name, value in options.items():
        if re.search(r"[\\\x00-\x1f]", str(value)):
            raise UserError(
                f"{command} --{name}: cannot hold a backslash or a line break, as {value!r} does; rename it"
            )
        if value is not None and value is not False:
            yield f"--{name}" if value is True else f"--{name}={shlex.quote(str(value))}"
