"""Filling in the sbatch templates of launch/. Every name and path is quoted on its way in."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from looped_common.bundled import LAUNCH
from looped_common.errors import UserError
from pipeline.execute.profile import Resources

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
    directives = [_directive(name, value) for name, value in options.items() if value not in (None, False)]
    parts = {"directives": "\n".join(directives), "environment": "\n".join(environment), "command": command}
    return re.sub(r"\{\{(\w+)\}\}", lambda field: parts[field[1]], (LAUNCH / f"{template}.sbatch").read_text())


def _directive(name: str, value: str | int | bool | None) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    if re.search(r"[\\\x00-\x1f]", str(value)):
        raise UserError(f"sbatch --{name}: cannot hold a backslash or a line break, as {value!r} does; rename it")
    return f"#SBATCH --{name}={shlex.quote(str(value))}"
