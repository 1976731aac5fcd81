"""One run's stages on this machine: training, evaluation and analysis. A failure is recorded with its reason."""

import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from data_prep.manifest import MANIFEST
from looped_common.errors import UserError
from looped_common.progress import note, warn
from pipeline import analyze, evaluate
from pipeline.execute.launch import Placement, check_job, launch
from pipeline.model import ModelError
from pipeline.model.errors import ChangedCode
from pipeline.runtime.devices import process_count, run_on_ranks
from pipeline.runtime.results import Status
from pipeline.study.pending import Request, RunWork
from pipeline.train.job import Job, OtherRun, check_held_out
from pipeline.train.migrations import recount_flops

EXPECTED = (UserError, ModelError, OSError)


def run_here(run_work: RunWork, placement: Placement) -> None:
    refuse_if_diverged(run_work)
    job = check_job(run_work.config, placement.ranks)
    if needs_training(job, run_work):
        attempt = launch(job, placement, mirror=False)  # the study mirrors all its runs at once
        if attempt.outcome == "stopped":
            note(f"{attempt.reason}; the same command goes on from there")
            raise KeyboardInterrupt
        if attempt.outcome != "finished":
            raise UserError(f"{attempt.outcome}: {attempt.reason}")
    elif not run_work.pending():
        note("up to date")
    if placement.threads:
        torch.set_num_threads(placement.threads * placement.nproc)  # only now that no rank is left to fork
    for request in run_work.pending():
        run_request(request, placement.nproc)
    run_work.mark_results()


def needs_training(job: Job, run_work: RunWork) -> bool:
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


def run_request(request: Request, nproc: int) -> None:
    if (gpus := min(nproc, process_count(None))) > 1:
        if code := run_on_ranks(gpus, arguments := request.arguments()):
            raise UserError(f"`looped {arguments[0]}` failed with exit code {code}")
        return
    if isinstance(request, evaluate.EvalRequest):
        evaluate.evaluate(request)
    else:
        analyze.analyze(request)
    torch.cuda.empty_cache()  # the next run trains in other processes


def try_stage(run_work: RunWork, do: Callable[[], None]) -> None:
    run_work.member = replace(run_work.member, error=None, is_other_run=False)
    try:
        do()
    except Exception as error:
        if not isinstance(error, EXPECTED):
            traceback.print_exc()
        record_failure(run_work, error)
        warn(f"{run_work.member.label}: {run_work.member.error}")


def record_failure(run_work: RunWork, error: Exception) -> None:
    reason = str(error) if isinstance(error, EXPECTED) else repr(error)
    run_work.member = replace(run_work.member, error=reason, is_other_run=isinstance(error, OtherRun))
    if isinstance(error, ChangedCode):
        run_work.mark_results(Status("out of date", "was made before Looped's code for this model was edited"))


def refuse_if_diverged(run_work: RunWork) -> None:
    """The same seed and data would only diverge again."""
    run = run_work.run
    if run.state() == "diverged":
        raise UserError(
            f"diverged: {run.attempts()[-1].reason}; to try again, `looped train {run.path / 'config.yaml'}`"
        )
