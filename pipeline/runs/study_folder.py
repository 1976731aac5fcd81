"""A study as it was launched: which runs make up which arm. The report and MLflow are built from this."""

import os
from dataclasses import dataclass
from pathlib import Path

from looped_common.files import read_json, write_json
from pipeline.runs.run_folder import RunFolder

FORMAT_VERSION = 1
RECORD = "study.json"


@dataclass(frozen=True)
class Member:
    """One seed of one arm."""

    arm: str
    baseline: str | None  # the arm that it is compared with
    seed: int
    run: RunFolder  # may not exist yet
    error: str | None = None  # why a stage of it could not be done
    is_other_run: bool = False  # the folder holds another experiment, whose results are not this arm's


@dataclass(frozen=True)
class StudyFolder:
    path: Path
    name: str
    members: list[Member]

    @property
    def report(self) -> Path:
        return self.path / "report"

    @classmethod
    def open(cls, path: Path) -> "StudyFolder":
        content = read_json(path / RECORD, FORMAT_VERSION)
        members = [Member(**each | {"run": RunFolder((path / each["run"]).resolve())}) for each in content["members"]]
        return cls(path, content["name"], members)

    def write(self) -> None:
        # Runs are named relative to the study, so the folder that holds both can be moved.
        members = [
            vars(member) | {"run": os.path.relpath(member.run.path.resolve(), self.path.resolve())}
            for member in self.members
        ]
        write_json(self.path / RECORD, {"format_version": FORMAT_VERSION, "name": self.name, "members": members})
