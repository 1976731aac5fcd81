"""What a study asks of each of its runs."""

from dataclasses import dataclass
from pathlib import Path

from looped_common.errors import UserError
from looped_common.settings import SettingsT, Tree, validate
from pipeline import analyze, evaluate
from pipeline.execute.jobs import TASK_DATA
from pipeline.runs.run_folder import RunFolder
from pipeline.runs.study_folder import Member
from pipeline.study.arms import Arm, Study
from pipeline.train.config import RunConfig
from pipeline.train.job import check_settings, with_absolute_paths

Request = evaluate.EvalRequest | analyze.AnalysisRequest


@dataclass(frozen=True)
class Stages:
    arm: Arm
    config: RunConfig  # with absolute paths
    requests: list[Request]  # what follows training

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(str(self.config.run.dir)))

    @property
    def label(self) -> str:
        return f"{self.arm.name}, seed {self.config.train.seed}"

    def member(self) -> Member:
        return Member(self.arm.name, self.arm.baseline, self.config.train.seed, self.run)

    def pending(self) -> list[Request]:
        """The requests whose results are missing or out of date."""
        return [request for request in self.requests if not (self.run.is_finished() and _is_up_to_date(request))]

    def refuse_if_diverged(self) -> None:
        """The same seed and data would only diverge again."""
        if self.run.state() == "diverged":
            reason = self.run.attempts()[-1].reason
            raise UserError(f"diverged: {reason}; to try again, `looped train {self.run.path / 'config.yaml'}`")


def plan_stages(study: Study, ranks: int) -> list[Stages]:
    """Checks every run's settings, so that a mistake in the last shows before the first starts."""
    planned = []
    for arm, given in study.runs():
        check_settings(given, ranks)
        config = with_absolute_paths(given)
        planned.append(Stages(arm, config, _requests(study, config)))
    return planned


def _requests(study: Study, config: RunConfig) -> list[Request]:
    run, is_looped = RunFolder(Path(str(config.run.dir))), config.model.shape.loops > 1
    ours = {"model": run.model, "data": config.data.path}
    requests: list[Request] = []
    if (settings := study.settings.evaluate) is not False:
        chosen = {"task_data": Path(config.run.root) / TASK_DATA} | settings
        if chosen.get("tasks") in ("none", []):
            chosen |= {"tasks": None, "task_data": None}
        chosen |= {} if is_looped else {"loops": 1}
        requests.append(_request(evaluate.EvalRequest, "evaluate", chosen, ours | {"out": run.evaluation}, study))
    if (settings := study.settings.analyze) is not False and is_looped:
        requests.append(_request(analyze.AnalysisRequest, "analyze", settings, ours | {"out": run.analysis}, study))
    return requests


def _request(kind: type[SettingsT], section: str, settings: Tree, ours: Tree, study: Study) -> SettingsT:
    if taken := sorted({"model", "out"} & set(settings)):
        raise UserError(f"{study.source}: {section}.{taken[0]} follows from each run; leave it out")
    return validate(kind, ours | settings, f"{study.source}, {section}")


def _is_up_to_date(request: Request) -> bool:
    if isinstance(request, evaluate.EvalRequest):
        return evaluate.is_up_to_date(request)
    return analyze.is_up_to_date(request)
