"""A study as it was launched: which runs make up which arm. The report and MLflow are built from this."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looped_common.files import read_json, write_json
from looped_common.privacy import without_locations
from pipeline.runtime.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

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
    # Studies that share a run but measure it differently have a folder each.
    evaluation_name: str = "eval"
    analysis_name: str = "analysis"

    @property
    def evaluation(self) -> Path:
        return self.run.path / self.evaluation_name

    @property
    def analysis(self) -> Path:
        return self.run.path / self.analysis_name

    @property
    def title(self) -> str:
        return self.arm

    @property
    def label(self) -> str:
        return f"{self.title}, seed {self.seed}"


@dataclass(frozen=True, kw_only=True)
class Trial(Member):
    """An arm's first seed at one point of its `tune` grid. The best one's run is a member too."""

    settings: dict[str, Any]
    loss: float | None = None  # on the validation sequences that the report does not score

    @property
    def title(self) -> str:
        return f"{self.arm} {spelled(self.settings)}"


def are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def edge_of(best: Any, tried: Sequence[tuple[Any, float | None]]) -> str | None:
    """`lowest` or `highest`, if the best of a key's numbers is that, given each trial's value and loss.

    Zero is a natural edge, as with no weight decay. A value that only ties with another gives no reason to go further.
    """
    values, least = [value for value, _ in tried], min(loss for _, loss in tried if loss is not None)
    if not are_numbers(values) or len({*values}) < 2 or not best or math.isinf(least):
        return None
    is_tied = any(loss == least and value != best for value, loss in tried)
    return None if is_tied else {min(values): "lowest", max(values): "highest"}.get(best)


def spelled(settings: dict[str, Any]) -> str:
    """As part of a name, such as `lr=0.003`. Names end up in papers, so a path gives only its last name."""
    return " ".join(f"{key.rpartition('.')[2]}={without_locations(value)}" for key, value in settings.items())


@dataclass(frozen=True)
class Question:
    """A study within a study, which gets a part of the report."""

    name: str
    title: str
    baselines: dict[str, str | None]  # of each of its arms


@dataclass(frozen=True)
class StudyFolder:
    path: Path
    name: str
    members: list[Member]  # an arm has none until it is tuned
    trials: list[Trial] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    measured_with: dict[str, str] = field(default_factory=dict)  # a hash of the `evaluate` and `analyze` settings
    dropped: list[RunFolder] = field(default_factory=list)  # runs that only earlier launches of the study had
    parents: list[Path] = field(default_factory=list)  # the weights that its arms start from
    has_parent: bool = False  # it scores an untouched model beside its arms
    extends_tuning: bool = True  # by default. Releases before 0.3 did not, so what they finished stays as it is

    def scores(self) -> "pd.DataFrame":
        """The report's table of every arm, seed, measure and loop count, from what the runs hold now."""
        return import_module("pipeline.report.tidy").read_scores(self)  # a higher layer, so it is found by name

    def differences(self) -> "pd.DataFrame":
        """The report's table of each arm minus its baseline, with intervals and verdicts."""
        return import_module("pipeline.report.tidy").read_differences(self)

    @property
    def report(self) -> Path:
        return self.path / "report"

    @property
    def parent_evaluation(self) -> Path:
        return self.path / "parent"

    @property
    def lock(self) -> Path:
        return self.path / "writer.lock"

    @property
    def everyone(self) -> list[Member]:
        """Each run once: the members, and the trials that were not chosen."""
        chosen = {member.run for member in self.members}
        return [*self.members, *(trial for trial in self.trials if trial.run not in chosen)]

    @property
    def runs(self) -> list[RunFolder]:
        """The study's current and dropped runs."""
        return [*(member.run for member in self.everyone), *self.dropped]

    @property
    def is_being_tuned(self) -> bool:
        return bool({trial.arm for trial in self.trials} - {member.arm for member in self.members})

    @classmethod
    def open(cls, path: Path) -> "StudyFolder":
        def located(entry: dict[str, Any]) -> dict[str, Any]:
            return entry | {"run": RunFolder((path / entry["run"]).resolve())}

        content = read_json(path / RECORD, FORMAT_VERSION)
        members = [Member(**located(each)) for each in content["members"]]
        trials = [Trial(**located(each)) for each in content.get("trials", [])]
        questions = [Question(**each) for each in content.get("questions", [])]
        dropped = [RunFolder((path / each).resolve()) for each in content.get("dropped", [])]
        parents = [(path / each).resolve() for each in content.get("parents", [])]
        measured_with, has_parent = content.get("measured_with", {}), content.get("has_parent", False)
        study = cls(path, content["name"], members, trials, questions, measured_with, dropped, parents, has_parent)
        if (extends := content.get("extends_tuning")) is None:
            extends = not trials or study.is_being_tuned or not all(each.run.has_begun() for each in members)
        return replace(study, extends_tuning=extends)

    def write(self) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "members": [self._entry(member) for member in self.members],
            "trials": [self._entry(trial) for trial in self.trials],
            "questions": [asdict(question) for question in self.questions],
            "measured_with": self.measured_with,
            "dropped": [self._relative(run.path) for run in self.dropped],
            "parents": [self._relative(parent) for parent in self.parents],
            "has_parent": self.has_parent,
            "extends_tuning": self.extends_tuning,
        }
        write_json(self.path / RECORD, content)

    def _entry(self, member: Member) -> dict[str, Any]:
        return vars(member) | {"run": self._relative(member.run.path)}

    def _relative(self, path: Path) -> str:
        """A path relative to the study, so that the folder which holds both can be moved."""
        return os.path.relpath(path.resolve(), self.path.resolve())
