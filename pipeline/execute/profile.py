"""A cluster profile: all that a user writes about their cluster. docs/clusters.md describes every key."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from looped_common.settings import LAUNCH, Settings, find_config, read_tree, validate

Kind = Literal["train", "evaluate", "cpu"]
# Jobs would not be found again, requeued or ordered if a profile changed these.
_OURS = {"array", "chdir", "dependency", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node", "signal"}
_OURS_IN_SRUN = _OURS | {"export", "kill-on-bad-exit", "label", "output", "pty", "wait"}
# Each rank picks its GPU by its number on the node, so every task must see all of the node's.
_BINDING_GPUS = {"gpu-bind", "gpus-per-socket", "gpus-per-task", "ntasks-per-gpu", "tres-bind", "tres-per-task"}


def _seconds(time: str) -> int:
    """Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError(f"'{time}' is not a Slurm time; write one such as 24:00:00 or 2-00:00:00")
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _checked_time(time: str) -> str:
    _seconds(time)
    return time


class Resources(Settings):
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 0
    processes_per_node: PositiveInt | None = None
    cpus_per_node: PositiveInt | None = None
    memory: str | None = None
    time: Annotated[str, AfterValidator(_checked_time)] | None = None
    options: dict[str, StrictBool | str] = {}  # noqa: RUF012 (pydantic copies it)
    wrapper: str | list[str] = ""
    srun_options: dict[str, StrictBool | str] = {}  # noqa: RUF012
    python: str | None = None

    @field_validator("wrapper")
    @classmethod
    def _check_wrapper(cls, wrapper: str | list[str]) -> str | list[str]:
        if isinstance(wrapper, list):
            return wrapper
        words = shlex.split(wrapper := wrapper.strip())  # raises ValueError for an open quote
        unquoted = re.sub(r"""\\.|'[^']*'|"[^"]*\"""", "", wrapper)
        if re.search(r"[;&|<>()`\n]|(^|\s)#", unquoted) or (words and re.match(r"\w+=", words[0])):
            raise ValueError("takes one command, such as `apptainer exec --nv image.sif`; put other lines in `setup`")
        return wrapper

    @field_validator("options", "srun_options")
    @classmethod
    def _check_options(cls, options: dict[str, bool | str], info: ValidationInfo) -> dict[str, bool | str]:
        command, ours = ("sbatch", _OURS) if info.field_name == "options" else ("srun", _OURS_IN_SRUN)
        for name in options:
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise ValueError(
                    f"'{name}' is not an option of {command}; give its long name without the leading dashes"
                )
            if name in ours:
                raise ValueError(f"Looped sets '{name}' itself; leave it out")
            if name in _BINDING_GPUS:
                raise ValueError(f"'{name}' would hide some of a node's GPUs from its ranks; use gpus_per_node")
        return options

    @property
    def wrapper_line(self) -> str:
        """Text is shell, as in `setup`, so that $SCRATCH works in it. A list's words stay as they are."""
        return self.wrapper if isinstance(self.wrapper, str) else shlex.join(self.wrapper)

    @property
    def is_wrapped(self) -> bool:
        """Whether tasks run in a wrapper or a container, where the Python that submits may not exist."""
        return bool(self.wrapper) or any(name.startswith(("container", "environment")) for name in self.srun_options)

    @property
    def processes(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1

    @property
    def cpus(self) -> int:
        return self.cpus_per_node or 4 * self.processes

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes


class Profile(Resources):
    format_version: Literal[1] = 1
    setup: list[str] | str = []  # noqa: RUF012 (pydantic copies it)
    warning_seconds: NonNegativeInt = 300
    data_parts: PositiveInt = 16
    evaluate: Resources = Resources()
    cpu: Resources = Resources()

    @model_validator(mode="after")
    def _check_warning(self) -> Self:
        # Slurm may warn a minute early, and a job that is warned as it starts would requeue for ever.
        if self.time and 0 < _seconds(self.time) <= self.warning_seconds + 120:
            raise ValueError(f"time: {self.time} leaves no time to train; raise it, or lower warning_seconds")
        return self

    def resources(self, kind: Kind) -> Resources:
        tree = self.model_dump(include=set(Resources.model_fields))
        if kind == "evaluate":
            tree |= {"nodes": 1} | self.evaluate.model_dump(exclude_unset=True)
        elif kind == "cpu":
            # Options such as gres or constraint describe the GPU nodes.
            tree |= {"gpus_per_node": 0, "processes_per_node": None, "cpus_per_node": None, "options": {}}
            tree |= self.cpu.model_dump(exclude_unset=True) | {"nodes": 1}
        return Resources(**tree)


def load_profile(name: str) -> Profile:
    return validate(Profile, read_tree(find_config(name, built_in=LAUNCH / "clusters")), name)
