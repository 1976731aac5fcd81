"""A study from data to report, here or as Slurm jobs. Either way only what is missing or out of date is done."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import data_prep
from looped_common.errors import UserError
from looped_common.progress import note, warn
from pipeline import analyze, evaluate
from pipeline.devices import process_count, run_on_ranks
from pipeline.execute import jobs
from pipeline.execute.jobs import Submission, data_recipe, snapshot_tasks
from pipeline.execute.launch import Placement, check_job, launch
from pipeline.model import ModelError
from pipeline.runs.finder import find_studies
from pipeline.runs.study_folder import Member, StudyFolder
from pipeline.study.arms import Study
from pipeline.study.stages import Request, Stages, plan_stages
from pipeline.train.job import OtherRun, preflight

_EXPECTED = (UserError, ModelError, OSError)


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
        _answer(request)


def _answer(request: Request) -> None:
    if (gpus := process_count(None)) > 1:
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
