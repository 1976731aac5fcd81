"""What to evaluate."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from looped_common.errors import suggest
from looped_common.settings import Settings, as_options, as_text, parse_numbers
from pipeline.evaluate.catalog import BBH_DEFAULT, BBH_MULTIPLE_CHOICE, GROUPS, TASKS

# The model's own bound, which cannot be imported without torch.
MAX_LOOPS = 1024


class EvalRequest(Settings):
    """The options of `looped eval`, which docs/evaluation.md describes. A list may be given as comma-separated text."""

    model: Path
    out: Path
    loops: tuple[int, ...] | None = None
    tasks: tuple[str, ...] | None = None
    task_data: Path | None = None
    data: Path | None = None
    limit: int | None = Field(None, ge=1)
    sequences: int | None = Field(None, ge=1)
    bbh_subtasks: tuple[str, ...] = BBH_DEFAULT
    headline: Literal["auto", "acc", "acc_norm"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    batch_tokens: int | None = Field(None, ge=1)

    @field_validator("model", "out", "task_data", "data")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("loops", mode="before")
    @classmethod
    def _parse_loops(cls, value: Any) -> Any:
        return None if value is None else tuple(sorted(set(parse_numbers(as_text(value), lowest=1, highest=MAX_LOOPS))))

    @field_validator("tasks", "bbh_subtasks", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        if value is None:
            return None
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not any(names):
            raise ValueError("takes one or more names, separated by commas")
        return tuple(dict.fromkeys(filter(None, names)))

    @field_validator("bbh_subtasks")
    @classmethod
    def _check_subtasks(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in (*BBH_MULTIPLE_CHOICE, "all"):
                raise ValueError(f"'{name}' is not a multiple-choice subtask; {suggest(name, BBH_MULTIPLE_CHOICE)}")
        return tuple(sorted(BBH_MULTIPLE_CHOICE if "all" in names else names))

    @property
    def task_names(self) -> tuple[str, ...]:
        """`data` alone asks for no tasks."""
        if self.tasks is None:
            return () if self.data is not None and self.task_data is None else TASKS
        members = GROUPS | {"all": TASKS}
        return tuple(dict.fromkeys(task for name in self.tasks for task in members.get(name, [name])))

    def arguments(self) -> list[str]:
        """This request as the arguments of `looped`."""
        return ["eval", str(self.model.absolute()), *as_options(self, ["model"])]
