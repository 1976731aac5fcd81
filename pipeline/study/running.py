"""A study from data to report, here or as Slurm jobs. Either way only what is missing or out of date is done."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import data_prep
from looped_common.errors import UserError
from looped_common.progress import note, warn
from looped_common.settings import SettingsT, Tree, validate
from pipeline import analyze, evaluate
from pipeline.devices import process_count, run_on_ranks
from pipeline.execute import jobs
from pipeline.execute.jobs import TASK_DATA, Submission, data_recipe, snapshot_tasks
from pipeline.execute.launch import Placement, check_job, launch
from pipeline.model import ModelError
from pipeline.runs.finder import find_studies
from pipeline.runs.run_folder import RunFolder
from pipeline.runs.study_folder import Member, StudyFolder
from pipeline.study.arms import Arm, Study
from pipeline.train.config import RunConfig
from pipeline.train.job import OtherRun, check_settings, preflight, with_absolute_paths

Request = evaluate.EvalRequest | analyze.AnalysisRequest
_EXPECTED = (UserError, ModelError, OSError)


@dataclass(frozen=True)
class Stages:
    """What a study asks of one of its runs."""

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


def check_study(study: Study) -> None:
    """Refuse the keys that running it would, without its data."""
    _recipes([Stages(arm, arm.config, _requests(study, arm.config)) for arm in study.arms])


def _requests(study: Study, config: RunConfig) -> list[Request]:
    run, is_looped = RunFolder(Path(str(config.run.dir))), config.model.shape.loops > 1
    ours = {"model": run.model, "data": config.data.path or ""}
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


def run_study(study: Study, placement: Placement) -> StudyFolder:
    """Everything but the report. A run that fails is recorded with its reason, and the rest go on."""
    planned = plan_stages(study, placement.ranks)
    _warn_of_dropped_runs(study, planned)
    _get_tasks(study, planned)
    for recipe in _recipes(planned):
        data_prep.prepare(recipe)
    folder = StudyFolder(study.folder, study.name, [_before_training(each, placement.ranks) for each in planned])
    folder.write()
    for index, stages in enumerate(planned):
        note(f"== {stages.label} ({index + 1} of {len(planned)})")
        folder.members[index] = _attempt(stages, partial(_run_here, stages, placement))
        folder.write()
    return folder


def submit_study(study: Study, submission: Submission) -> StudyFolder:
    planned = plan_stages(study, submission.profile.ranks)
    _warn_of_dropped_runs(study, planned)
    if not submission.dry_run:
        _get_tasks(study, planned)
    data_jobs = {recipe.out: jobs.submit_data(submission, recipe) for recipe in _recipes(planned)}
    submitted: list[str] = []

    def submit_run(stages: Stages) -> None:
        stages.refuse_if_diverged()
        training = None
        if not (data_job := data_jobs.get(Path(str(stages.config.data.path)))):
            preflight(stages.config, submission.profile.ranks)
        elif stages.run.has_progress():
            raise OtherRun(f"{stages.run.path}: its data is being made again, and may differ; submit again after that")
        if not stages.run.is_finished():
            submitted.append(training := jobs.submit_training(submission, stages.config, [data_job]))
        for request in stages.pending():
            submitted.append(jobs.submit_on_ranks(submission, request.arguments(), request.out, [data_job, training]))

    folder = StudyFolder(study.folder, study.name, [_attempt(each, partial(submit_run, each)) for each in planned])
    if not submission.dry_run:
        folder.write()
    submission.job("report", folder.path, ["report", str(folder.path)], "cpu", after=submitted, even_if_failed=True)
    return folder


def _before_training(stages: Stages, ranks: int) -> Member:
    """A report may be written before this run's turn comes, and must not take another experiment for it."""
    try:
        if stages.run.has_progress():
            preflight(stages.config, ranks)
    except _EXPECTED as error:
        return _failed(stages, error)
    return stages.member()


def _attempt(stages: Stages, work: Callable[[], None]) -> Member:
    try:
        work()
    except Exception as error:
        if not isinstance(error, _EXPECTED):
            traceback.print_exc()
        member = _failed(stages, error)
        warn(f"{stages.label}: {member.error}")
        return member
    return stages.member()


def _failed(stages: Stages, error: Exception) -> Member:
    reason = str(error) if isinstance(error, _EXPECTED) else repr(error)
    return replace(stages.member(), error=reason, is_other_run=isinstance(error, OtherRun))


def _run_here(stages: Stages, placement: Placement) -> None:
    stages.refuse_if_diverged()
    job = check_job(stages.config, placement.ranks)
    if not job.run.is_finished():
        attempt = launch(job, placement)
        if attempt.outcome == "stopped":
            note(f"{attempt.reason}; the same command goes on from there")
            raise KeyboardInterrupt
        if attempt.outcome != "finished":
            raise UserError(f"{attempt.outcome}: {attempt.reason}")
    elif not stages.pending():
        note("up to date")
    for request in stages.pending():
        _answer(request, placement.nproc)


def _answer(request: Request, nproc: int) -> None:
    if (gpus := min(nproc, process_count(None))) > 1:
        if code := run_on_ranks(gpus, arguments := request.arguments()):
            raise UserError(f"`looped {arguments[0]}` failed with exit code {code}")
        return
    if isinstance(request, evaluate.EvalRequest):
        evaluate.evaluate(request)
    else:
        analyze.analyze(request)
    torch.cuda.empty_cache()  # the next run trains in other processes


def _warn_of_dropped_runs(study: Study, planned: Sequence[Stages]) -> None:
    earlier = {member.run.path for folder in find_studies(study.folder) for member in folder.members}
    if dropped := earlier - {stages.run.path.resolve() for stages in planned}:
        warn(
            f"{len(dropped)} earlier runs of '{study.name}' leave its report, though their folders stay; "
            "the earlier command brings them back, and name=OTHER keeps a trial apart"
        )


def _recipes(planned: Sequence[Stages]) -> list[data_prep.Recipe]:
    recipes: dict[Path, data_prep.Recipe] = {}
    for recipe in filter(None, (data_recipe(stages.config) for stages in planned)):
        if recipes.setdefault(recipe.out, recipe) != recipe:
            raise UserError(
                f"{recipe.out}: two arms give it different data.recipe settings; give one another data.path"
            )
    return list(recipes.values())


def _get_tasks(study: Study, planned: Sequence[Stages]) -> None:
    """Every run is scored on the same tasks, so the first speaks for all."""
    if study.settings.evaluate is not False:
        request = next(each for each in planned[0].requests if isinstance(each, evaluate.EvalRequest))
        snapshot_tasks(request, download="task_data" not in study.settings.evaluate)
