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
from looped_common.errors import UserError
from looped_common.files import read_json, write_json
from looped_common.lock import WriterLock
from looped_common.progress import note, warn
from pipeline import analyze, evaluate
from pipeline.devices import process_count, run_on_ranks
from pipeline.execute import jobs
from pipeline.execute.jobs import Submission, snapshot_tasks
from pipeline.execute.launch import Placement, check_job, launch
from pipeline.execute.profile import Profile
from pipeline.model import ModelError
from pipeline.report.tuning import edge_warnings
from pipeline.runs.study_folder import StudyFolder
from pipeline.study.agenda import Agenda, Request, Stages, check_study, data_recipes, fetch_validation_data, requests_of
from pipeline.study.arms import Study
from pipeline.train.job import OtherRun, check_settings, preflight, with_absolute_paths
from pipeline.train.plugins import load_plugins

_EXPECTED = (UserError, ModelError, OSError)
_WAITING = "waiting.json"  # in the study's folder: what the job that follows the trials is to submit


def run_study(study: Study, placement: Placement) -> StudyFolder:
    """Everything but the report. A run that fails is recorded with its reason, and the rest go on."""
    agenda = _checked_agenda(study, placement.ranks)
    with WriterLock(agenda.earlier.lock):
        _fetch_inputs(study)
        for recipe in data_recipes(study):
            data_prep.prepare(recipe)
        if agenda.trials:
            _mark_other_runs(agenda.trials, placement.ranks)
            _enrol(agenda, placement.ranks).write()
            _run_each(agenda, agenda.trials, placement)
        _enrol(agenda, placement.ranks).write()
        _warn_of_changes(agenda)
        _run_each(agenda, agenda.members, placement)
    return agenda.record()


def _run_each(agenda: Agenda, runs: Sequence[Stages], placement: Placement) -> None:
    for number, stages in enumerate(runs, 1):
        note(f"== {stages.member.label} ({number} of {len(runs)}{' trials' if runs is agenda.trials else ''})")
        before = stages.member
        _attempt(stages, partial(_run_here, stages, placement))
        if stages.member != before:
            agenda.record().write()


def _run_here(stages: Stages, placement: Placement) -> None:
    _refuse_if_diverged(stages)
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


def submit_study(study: Study, submission: Submission) -> StudyFolder:
    """Which seeds to train is known only after the trials, so a job that follows them submits the rest."""
    agenda = _checked_agenda(study, submission.profile.ranks)
    with nullcontext() if submission.dry_run else WriterLock(agenda.earlier.lock):
        if not submission.dry_run:
            _fetch_inputs(study)
        data_jobs = {recipe.out: jobs.submit_data(submission, recipe) for recipe in data_recipes(study)}
        trial_jobs = _submit_each(agenda.trials, submission, data_jobs)
        awaited = [*trial_jobs, *filter(None, data_jobs.values())] if study.is_tuned else []
        # A job of an earlier submission may still be waiting, and must not bring back that one's arms.
        if not submission.dry_run and (awaited or (study.folder / _WAITING).exists()):
            frozen = TypeAdapter(Study).dump_python(study, mode="json")
            profile = submission.profile.model_dump(exclude_unset=True)
            waiting = {"study": frozen, "profile": profile, "folder": str(Path.cwd())}
            write_json(study.folder / _WAITING, waiting, private=True)  # a profile's `setup` may hold a key
        member_jobs = _submit_members(agenda, submission, data_jobs)
        _warn_of_changes(agenda)
        if awaited:
            arguments = ["after-trials", str(study.folder)]
            submission.job("tune", study.folder, arguments, "cpu", "relay", after=awaited, even_if_failed=True)
        else:
            _submit_report(study, submission, member_jobs)
    return agenda.record()


def submit_after_trials(folder: Path) -> StudyFolder:
    """The work of the job that follows the trials. It never repeats a trial, or one that fails would run for ever."""
    with WriterLock(StudyFolder.open(folder).lock, wait=True):
        waiting = read_json(folder / _WAITING)
        os.chdir(waiting["folder"])
        study = TypeAdapter(Study).validate_python(waiting["study"])
        for layer in (layer for arm in study.arms for layer in arm.layers):
            load_plugins(layer.get("plugins"), study.source)
        agenda, submission = Agenda(study), Submission(Profile(**waiting["profile"]), study.root)
        _mark_other_runs(agenda.trials, submission.profile.ranks)
        _submit_report(study, submission, _submit_members(agenda, submission, {}))
    return agenda.record()


def _submit_members(agenda: Agenda, submission: Submission, data_jobs: Mapping[Path, str | None]) -> list[str]:
    agenda.enrol()
    submitted = _submit_each(agenda.members, submission, data_jobs)
    if not submission.dry_run:
        agenda.record().write()
    return submitted


def _submit_each(runs: Sequence[Stages], submission: Submission, data_jobs: Mapping[Path, str | None]) -> list[str]:
    submitted: list[str] = []

    def submit(stages: Stages) -> None:
        _refuse_if_diverged(stages)
        training = None
        if not (data_job := data_jobs.get(Path(str(stages.config.data.path)))):
            preflight(stages.config, submission.profile.ranks)
        elif stages.run.has_progress():
            raise OtherRun(f"{stages.run.path}: its data is being made again, and may differ; submit again after that")
        if not stages.run.is_finished():
            submitted.append(training := jobs.submit_training(submission, stages.config, [data_job]))
        for request in stages.pending():
            submitted.append(jobs.submit_on_ranks(submission, request.arguments(), request.out, [data_job, training]))

    for stages in runs:
        _attempt(stages, partial(submit, stages))
    return submitted


def _submit_report(study: Study, submission: Submission, after: Sequence[str]) -> None:
    submission.job("report", study.folder, ["report", str(study.folder)], "cpu", after=after, even_if_failed=True)


def _checked_agenda(study: Study, ranks: int) -> Agenda:
    agenda = Agenda(study)
    for config in [*(arm.config for arm in study.arms), *(trial.config for trial in agenda.trials)]:
        check_settings(config, ranks)
    check_study(study)
    return agenda


def _enrol(agenda: Agenda, ranks: int) -> StudyFolder:
    agenda.enrol()
    _mark_other_runs(agenda.members, ranks)
    return agenda.record()


def _mark_other_runs(runs: Sequence[Stages], ranks: int) -> None:
    """A report may be written before a run's turn comes, and must not take another experiment for it."""
    for stages in runs:
        try:
            if stages.run.has_progress():
                preflight(stages.config, ranks)
        except _EXPECTED as error:
            _record_failure(stages, error)


def _attempt(stages: Stages, work: Callable[[], None]) -> None:
    stages.member = replace(stages.member, error=None, is_other_run=False)
    try:
        work()
    except Exception as error:
        if not isinstance(error, _EXPECTED):
            traceback.print_exc()
        _record_failure(stages, error)
        warn(f"{stages.member.label}: {stages.member.error}")


def _record_failure(stages: Stages, error: Exception) -> None:
    reason = str(error) if isinstance(error, _EXPECTED) else repr(error)
    stages.member = replace(stages.member, error=reason, is_other_run=isinstance(error, OtherRun))


def _refuse_if_diverged(stages: Stages) -> None:
    """The same seed and data would only diverge again."""
    run = stages.run
    if run.state() == "diverged":
        raise UserError(
            f"diverged: {run.attempts()[-1].reason}; to try again, `looped train {run.path / 'config.yaml'}`"
        )


def _warn_of_changes(agenda: Agenda) -> None:
    now = agenda.record()
    for caution in edge_warnings(now):
        warn(caution)
    if dropped := {member.run for member in agenda.earlier.members} & set(now.dropped):
        warn(
            f"{len(dropped)} earlier runs of '{now.name}' leave its report, though their folders stay; "
            "the earlier command brings them back, and name=OTHER keeps a variation apart"
        )


def _fetch_inputs(study: Study) -> None:
    """Here, where there is internet. Every run is scored on the same tasks, so the first speaks for all."""
    fetch_validation_data(study)
    if study.settings.evaluate is not False:
        request = requests_of(study, with_absolute_paths(study.arms[0].config))[0]
        assert isinstance(request, evaluate.EvalRequest)
        snapshot_tasks(request, download="task_data" not in study.settings.evaluate)
