"""A study from data to report, here or as Slurm jobs. Either way only what is missing or out of date is done."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter

import data_prep
from data_prep.manifest import MANIFEST
from looped_common.errors import UserError
from looped_common.files import read_json, write_json
from looped_common.lock import WriterLock
from looped_common.progress import note, warn
from pipeline import analyze, evaluate
from pipeline.execute import jobs
from pipeline.execute.jobs import Submission, snapshot_tasks
from pipeline.execute.launch import Placement, check_job, launch
from pipeline.execute.profile import Profile
from pipeline.model import ModelError
from pipeline.model.errors import ChangedCode
from pipeline.report.tuning import edge_warnings
from pipeline.runtime.devices import process_count, run_on_ranks
from pipeline.runtime.results import Status
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import Study
from pipeline.study.pending import (
    PendingWork,
    Request,
    RunWork,
    check_study,
    check_training,
    data_recipes,
    fetch_validation_data,
    open_study_parent,
    requests_of,
)
from pipeline.train.job import Job, OtherRun, check_held_out, preflight, with_absolute_paths
from pipeline.train.migrations import recount_flops
from pipeline.train.plugins import load_plugins

_EXPECTED = (UserError, ModelError, OSError)
_WAITING = "waiting.json"  # in the study's folder: what the job that follows the trials is to submit


def run_study(study: Study, placement: Placement) -> StudyFolder:
    """Everything but the report. A run that fails is recorded with its reason, and the rest go on."""
    pending = _checked_work(study, placement.ranks)
    with WriterLock(pending.earlier.lock):
        _fetch_inputs(study)
        for recipe in data_recipes(study):
            data_prep.prepare(recipe)
        pending.list_trials()
        if request := pending.parent_request():
            note("== the untouched parent")
            _run_request(request, placement.nproc)
        if pending.trials:
            _mark_stale(pending.trials, placement.ranks)
            _find_members(pending, placement.ranks).write()
            _run_each(pending, pending.trials, placement)
        _find_members(pending, placement.ranks).write()
        _warn_of_changes(pending)
        _run_each(pending, pending.members, placement)
    return pending.record()


def _run_each(pending: PendingWork, runs: Sequence[RunWork], placement: Placement) -> None:
    for number, run_work in enumerate(runs, 1):
        note(f"== {run_work.member.label} ({number} of {len(runs)}{' trials' if runs is pending.trials else ''})")
        before = run_work.member
        _attempt(run_work, partial(_run_here, run_work, placement))
        if run_work.member != before:
            pending.record().write()


def _run_here(run_work: RunWork, placement: Placement) -> None:
    _refuse_if_diverged(run_work)
    job = check_job(run_work.config, placement.ranks)
    if _needs_training(job, run_work):
        attempt = launch(job, placement)
        if attempt.outcome == "stopped":
            note(f"{attempt.reason}; the same command goes on from there")
            raise KeyboardInterrupt
        if attempt.outcome != "finished":
            raise UserError(f"{attempt.outcome}: {attempt.reason}")
    elif not run_work.pending():
        note("up to date")
    for request in run_work.pending():
        _run_request(request, placement.nproc)
    run_work.mark_results()


def _needs_training(job: Job, run_work: RunWork) -> bool:
    """Whether the run needs training. First restore its final weights, unless deleted and needed by no result."""
    run = job.run
    run.restore_changed_model()
    recount_flops(run, job.describe)
    if run.has_lost_weights() and not run_work.pending():
        return False
    run.restore_deleted_model()
    if job.is_done and run.has_lost_weights():
        raise UserError(f"{run.path}: has results to make, but {run.why_weights_are_gone()}")
    scored = {data for request in run_work.requests for data in request.sources if (data / MANIFEST).is_file()}
    check_held_out(job, sorted(scored))
    return not job.is_done


def _run_request(request: Request, nproc: int) -> None:
    if (gpus := min(nproc, process_count(None))) > 1:
        if code := run_on_ranks(gpus, arguments := request.arguments()):
            raise UserError(f"`looped {arguments[0]}` failed with exit code {code}")
        return
    if isinstance(request, evaluate.EvalRequest):
        evaluate.evaluate(request)
    else:
        analyze.analyze(request)
    torch.cuda.empty_cache()  # the next run trains in other processes


def submit_study(study: Study, submission: Submission) -> StudyFolder:
    """Which seeds to train is known only after the trials, so a job that follows them submits the rest."""
    pending = _checked_work(study, submission.profile.ranks)
    with nullcontext() if submission.dry_run else WriterLock(pending.earlier.lock):
        if not submission.dry_run:
            _fetch_inputs(study)
        data_jobs = {recipe.out: jobs.submit_data(submission, recipe) for recipe in data_recipes(study)}
        pending.list_trials()
        trial_jobs = _submit_each(pending.trials, submission, data_jobs)
        awaited = [*trial_jobs, *filter(None, data_jobs.values())] if study.is_tuned else []
        # A job of an earlier submission may still be waiting, and must not bring back that submission's arms.
        if not submission.dry_run and (awaited or (study.folder / _WAITING).exists()):
            frozen = TypeAdapter(Study).dump_python(study, mode="json")
            profile = submission.profile.model_dump(exclude_unset=True)
            waiting = {"study": frozen, "profile": profile, "folder": str(Path.cwd())}
            write_json(study.folder / _WAITING, waiting, private=True)  # a profile's `setup` may hold a key
        member_jobs = _submit_members(pending, submission, data_jobs)
        _warn_of_changes(pending)
        if awaited:
            arguments = ["after-trials", str(study.folder)]
            submission.job("tune", study.folder, arguments, "cpu", "relay", after=awaited, even_if_failed=True)
        else:
            _submit_report(study, submission, member_jobs)
    return pending.record()


def submit_after_trials(folder: Path) -> StudyFolder:
    """The work of the job that follows the trials. It never repeats a trial, as a failing one would loop for ever."""
    with WriterLock(StudyFolder.open(folder).lock, wait=True):
        waiting = read_json(folder / _WAITING)
        os.chdir(waiting["folder"])
        study = TypeAdapter(Study).validate_python(waiting["study"])
        for layer in (layer for arm in study.arms for layer in arm.layers):
            load_plugins(layer.get("plugins"), study.source)
        pending, submission = PendingWork(study), Submission(Profile(**waiting["profile"]), study.root)
        pending.list_trials()
        _mark_stale(pending.trials, submission.profile.ranks)
        _submit_report(study, submission, _submit_members(pending, submission, {}))
    return pending.record()


def _submit_members(pending: PendingWork, submission: Submission, data_jobs: Mapping[Path, str | None]) -> list[str]:
    pending.list_members()
    submitted = _submit_each(pending.members, submission, data_jobs)
    if not submission.dry_run:
        if request := pending.parent_request():
            submitted.append(jobs.submit_on_ranks(submission, request.arguments(), request.out, data_jobs.values()))
        pending.record().write()
    return submitted


def _submit_each(runs: Sequence[RunWork], submission: Submission, data_jobs: Mapping[Path, str | None]) -> list[str]:
    submitted: list[str] = []

    def submit(run_work: RunWork) -> None:
        _refuse_if_diverged(run_work)
        training, needs_training = None, not run_work.run.is_finished()
        if not (data_job := data_jobs.get(Path(str(run_work.config.data.path)))):
            job = preflight(run_work.config, submission.profile.ranks)
            if not submission.dry_run:
                run_work.mark_results()
                needs_training = _needs_training(job, run_work)
        elif run_work.run.has_progress():
            raise OtherRun(
                f"{run_work.run.path}: its data is being made again, and may differ; submit again after that"
            )
        if needs_training:
            submitted.append(training := jobs.submit_training(submission, run_work.config, [data_job]))
        for request in run_work.pending():
            submitted.append(jobs.submit_on_ranks(submission, request.arguments(), request.out, [data_job, training]))

    for run_work in runs:
        _attempt(run_work, partial(submit, run_work))
    return submitted


def _submit_report(study: Study, submission: Submission, after: Sequence[str]) -> None:
    submission.job("report", study.folder, ["report", str(study.folder)], "cpu", after=after, even_if_failed=True)


def _checked_work(study: Study, ranks: int) -> PendingWork:
    check_training(study, ranks)
    check_study(study)
    return PendingWork(study)


def _find_members(pending: PendingWork, ranks: int) -> StudyFolder:
    pending.list_members()
    _mark_stale(pending.members, ranks)
    return pending.record()


def _mark_stale(runs: Sequence[RunWork], ranks: int) -> None:
    """A report may be written before a run's turn comes, and must not show another experiment's or old results."""
    for run_work in runs:
        try:
            if run_work.run.has_progress():
                run_work.mark_results()
                preflight(run_work.config, ranks)
        except _EXPECTED as error:
            _record_failure(run_work, error)


def _attempt(run_work: RunWork, do: Callable[[], None]) -> None:
    run_work.member = replace(run_work.member, error=None, is_other_run=False)
    try:
        do()
    except Exception as error:
        if not isinstance(error, _EXPECTED):
            traceback.print_exc()
        _record_failure(run_work, error)
        warn(f"{run_work.member.label}: {run_work.member.error}")


def _record_failure(run_work: RunWork, error: Exception) -> None:
    reason = str(error) if isinstance(error, _EXPECTED) else repr(error)
    run_work.member = replace(run_work.member, error=reason, is_other_run=isinstance(error, OtherRun))
    if isinstance(error, ChangedCode):
        run_work.mark_results(Status("out of date", "was made before Looped's code for this model was edited"))


def _refuse_if_diverged(run_work: RunWork) -> None:
    """The same seed and data would only diverge again."""
    run = run_work.run
    if run.state() == "diverged":
        raise UserError(
            f"diverged: {run.attempts()[-1].reason}; to try again, `looped train {run.path / 'config.yaml'}`"
        )


def _warn_of_changes(pending: PendingWork) -> None:
    now = pending.record()
    for caution in edge_warnings(now):
        warn(caution)
    if dropped := {member.run for member in pending.earlier.members} & set(now.dropped):
        warn(
            f"{len(dropped)} earlier runs of '{now.name}' leave its report, though their folders stay; "
            "the earlier command brings them back, and name=OTHER keeps a variation apart"
        )


def _fetch_inputs(study: Study) -> None:
    """Download here, where there is internet. Every run is scored on the same tasks, so one request covers all."""
    if study.settings.parent is not None:
        open_study_parent(study)  # refuse it before any job is queued
    fetch_validation_data(study)
    if study.settings.evaluate is not False:
        request = requests_of(study, with_absolute_paths(study.arms[0].config))[0]
        assert isinstance(request, evaluate.EvalRequest)
        snapshot_tasks(request, download=not study.settings.evaluate.get("task_data"))
