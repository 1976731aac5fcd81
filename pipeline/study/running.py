"""A study from data to report, here or as Slurm jobs. Either way only what is missing or out of date is done."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import compress
from pathlib import Path

from pydantic import TypeAdapter

import data_prep
from looped_common.files import read_json, write_json
from looped_common.lock import WriterLock
from looped_common.progress import note, warn
from pipeline import evaluate
from pipeline.execute import jobs
from pipeline.execute.jobs import Submission, snapshot_tasks
from pipeline.execute.launch import Placement
from pipeline.execute.profile import Profile
from pipeline.report.tuning import edge_warnings
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import Study
from pipeline.study.pending import (
    PendingWork,
    RunWork,
    check_study,
    check_training,
    data_recipes,
    fetch_validation_data,
    open_study_parent,
    requests_of,
)
from pipeline.study.report import write_report
from pipeline.study.sharing import choose_sharing
from pipeline.study.stages import (
    EXPECTED,
    needs_training,
    record_failure,
    refuse_if_diverged,
    run_here,
    run_request,
    try_stage,
)
from pipeline.study.workers import Workers
from pipeline.tracking import mirroring_study
from pipeline.train.job import OtherRun, preflight, with_absolute_paths
from pipeline.train.plugins import load_plugins

_WAITING = "waiting.json"  # in the study's folder: what the job that follows the trials is to submit


def run_study(study: Study, jobs: int | None = None, nproc: int | None = None) -> StudyFolder:
    """From the data to the report. A run that fails is recorded with its reason, and the rest go on."""
    sharing = choose_sharing(study, jobs, nproc)
    pending = _checked_work(study, sharing.nproc)
    with WriterLock(pending.earlier.lock), closing(Workers(sharing)) as workers:
        _fetch_inputs(study)
        for recipe in data_recipes(study):
            data_prep.prepare(recipe)
        pending.list_trials()
        if request := pending.parent_request():
            note("== the untouched parent")
            run_request(request, sharing.nproc)
        with mirroring_study(study.folder):
            trials = pending.trials[:]
            while trials:
                _mark_stale(trials, sharing.nproc)
                _find_members(pending, sharing.nproc).write()
                _run_each(pending, trials, workers)
                trials = pending.extend_trials()
            _find_members(pending, sharing.nproc).write()
            _warn_of_changes(pending)
            _run_each(pending, pending.members, workers)
            workers.close()
            write_report(folder := pending.record())
    return folder


def _run_each(pending: PendingWork, runs: Sequence[RunWork], workers: Workers) -> None:
    done = [run_work.run.is_finished() and not run_work.pending() for run_work in runs]
    for run_work in compress(runs, done):  # these are only checked, which is not worth a worker
        note(f"== {run_work.member.label}")
        try_stage(run_work, partial(run_here, run_work, Placement(workers.sharing.nproc)))
    pending.record().write()
    for _ in workers.run([run_work for run_work, is_done in zip(runs, done, strict=True) if not is_done]):
        pending.record().write()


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
        _submit_next(study, submission, awaited, member_jobs)
    return pending.record()


def submit_after_trials(folder: Path) -> StudyFolder:
    """The work of the job that follows the trials. It never repeats a trial, as a failing one would loop for ever.

    If a best value lies at the edge of its list, it submits the trials beyond, and another such job.
    """
    with WriterLock(StudyFolder.open(folder).lock, wait=True):
        waiting = read_json(folder / _WAITING)
        os.chdir(waiting["folder"])
        study = TypeAdapter(Study).validate_python(waiting["study"])
        for layer in (layer for arm in study.arms for layer in arm.layers):
            load_plugins(layer.get("plugins"), study.source)
        pending, submission = PendingWork(study), Submission(Profile(**waiting["profile"]), study.root)
        pending.list_trials()
        _mark_stale(pending.trials, submission.profile.ranks)
        submitted = {trial.run.path for trial in pending.earlier.trials}
        beyond = [run_work for run_work in pending.trials if run_work.run.path.resolve() not in submitted]
        awaited = _submit_each(beyond, submission, {})
        _submit_next(study, submission, awaited, _submit_members(pending, submission, {}))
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
        refuse_if_diverged(run_work)
        training, is_to_train = None, not run_work.run.is_finished()
        if not (data_job := data_jobs.get(Path(str(run_work.config.data.path)))):
            job = preflight(run_work.config, submission.profile.ranks)
            if not submission.dry_run:
                run_work.mark_results()
                is_to_train = needs_training(job, run_work)
        elif run_work.run.has_progress():
            raise OtherRun(
                f"{run_work.run.path}: its data is being made again, and may differ; submit again after that"
            )
        if is_to_train:
            submitted.append(training := jobs.submit_training(submission, run_work.config, [data_job]))
        for request in run_work.pending():
            submitted.append(jobs.submit_on_ranks(submission, request.arguments(), request.out, [data_job, training]))

    for run_work in runs:
        try_stage(run_work, partial(submit, run_work))
    return submitted


def _submit_next(study: Study, submission: Submission, trials: Sequence[str], members: Sequence[str]) -> None:
    """The job that follows the trials or, if none is awaited, the report."""
    folder = study.folder
    if trials:
        submission.job("tune", folder, ["after-trials", str(folder)], "cpu", "relay", after=trials, even_if_failed=True)
    else:
        submission.job("report", folder, ["report", str(folder)], "cpu", after=members, even_if_failed=True)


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
        except EXPECTED as error:
            record_failure(run_work, error)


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
