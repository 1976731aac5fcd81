"""`looped train`, `status`, `cancel`, `prune` and `doctor`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from looped_common.errors import UserError
from looped_common.progress import format_bytes, note
from pipeline.cli.shared import Cluster, DryRun, Nodes, Nproc, Overrides, submission_for

if TYPE_CHECKING:
    from pipeline.execute.launch import Placement
    from pipeline.train.job import Job

app = typer.Typer()
Folder = Annotated[Path, typer.Argument(help="A run, a study or a folder of runs.")]

EXIT_STOPPED = 75  # EX_TEMPFAIL: nothing is wrong, but the run is not done


@app.command()
def train(
    name: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A file, a built-in config (qwen/4x7) or an arm's name.")
    ],
    overrides: Overrides = None,
    nproc: Nproc = None,
    nodes: Nodes = None,
    cluster: Cluster = None,
    dry_run: DryRun = False,
) -> None:
    """Train a model. The same command resumes it."""
    from looped_common.settings import parse_overrides
    from pipeline.execute.jobs import submit_training
    from pipeline.execute.launch import Placement, check_job, join_as_later_node
    from pipeline.study.lookup import load_config
    from pipeline.train.job import check_settings, preflight, with_absolute_paths

    config = load_config(name, parse_overrides(overrides or []))
    root = Path(config.run.dir).expanduser().parent if config.run.dir else Path(config.run.root)
    if submission := submission_for(cluster, dry_run, root, nproc=nproc, nodes=nodes):
        check_settings(config, submission.profile.ranks)
        data_jobs = [submission.queued("finish", Path(source).expanduser()) for source in config.data.weights]
        if not (dry_run or any(data_jobs)) and _is_done(job := preflight(config, submission.profile.ranks)):
            _say_finished(job)
        else:
            submit_training(submission, config := with_absolute_paths(config), data_jobs)
            note(f"The run's folder is {config.run.dir}")
        return
    placement = Placement.from_options(nproc, nodes)
    if placement.node:
        join_as_later_node(placement, [name, *(overrides or [])])
    job = check_job(config, placement.ranks)
    if _is_done(job) and placement.node is None:  # a job's other nodes are waiting for this one's ranks
        _say_finished(job)
    else:
        _train_here(job, placement)


def _is_done(job: "Job") -> bool:
    """Whether the run is done. First restore its final weights, if its last checkpoint has them."""
    job.run.restore_changed_model()
    job.run.restore_deleted_model()
    return job.is_done


def _say_finished(job: "Job") -> None:
    run = job.run
    print(f"Already finished; {f'the model is in {run.model}' if run.has_weights() else run.why_weights_are_gone()}")


def _train_here(job: "Job", placement: "Placement") -> None:
    from pipeline.execute.launch import launch
    from pipeline.execute.slurm import requeue_unless_cancelled

    try:
        attempt = launch(job, placement)
    except KeyboardInterrupt:
        note("Stopped before training began.")
    else:
        if attempt.outcome == "finished":
            print(f"Finished: {attempt.reason}; the model is in {job.run.model}")
            return
        if attempt.outcome != "stopped":
            raise UserError(f"{job.run.path.name} {attempt.outcome}: {attempt.reason}")
        note(f"Stopped: {attempt.reason}. The same command resumes.")
    if placement.calls_srun:
        requeue_unless_cancelled()
    raise typer.Exit(EXIT_STOPPED)


@app.command()
def status(folder: Folder = Path("runs")) -> None:
    """Show each run's progress, and why each of its attempts ended."""
    from looped_common.tables import print_table
    from pipeline.runtime.status import statuses

    if not (runs := statuses(folder)):
        print(f"{folder} holds no runs yet. A queued job makes its run when it starts; `squeue --me` lists those.")
        return
    print_table(run.row for run in runs)
    for run in runs:
        if run.history:
            print(f"\n{run.row['run']}", *run.history, sep="\n  ")


@app.command()
def cancel(
    which: Annotated[Path, typer.Argument(metavar="STUDY_OR_RUN", help="Its folder, or its name in runs/.")],
) -> None:
    """Cancel the Slurm jobs of a study or a run, and no others. Training saves first; submit again to go on."""
    from pipeline.execute import cleanup
    from pipeline.runtime.finder import kind_of

    places = [which.expanduser(), "runs" / which]
    is_name = which.suffix == ".yaml" or len(which.parts) == 1
    named = [places[0], *([Path("runs/studies", which.name.removesuffix(".yaml"))] if is_name else []), places[1]]
    # A run that is still queued has no folder.
    folders = [folder for folder in named if kind_of(folder)][:1] or places
    cancelled = {job: name for folder in folders for job, name in cleanup.cancel(folder.absolute()).items()}
    for job, name in cancelled.items():
        print(f"Cancelled job {job}, {name}")
    if cancelled:
        return
    if not any(folder.is_dir() for folder in folders):
        raise UserError(f"{which}: is no study or run, and no job is queued for it; `looped status` lists the runs")
    print(f"{folders[0]} has no jobs to cancel. What runs outside Slurm stops with Ctrl-C.")


@app.command()
def prune(
    folder: Folder = Path("runs"),
    yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False,
) -> None:
    """List the checkpoints and orphaned runs that could go. Final models, milestones, parents and live runs stay."""
    from looped_common.tables import print_table
    from pipeline.execute.cleanup import find_deletable

    if not (sizes := {deletable: deletable.size() for deletable in find_deletable(folder.expanduser())}):
        print(f"Nothing in {folder} can go.")
        return
    print_table(
        {"folder": os.path.relpath(deletable.path), "size": format_bytes(size), "what it is": deletable.reason}
        for deletable, size in sizes.items()
    )
    total = format_bytes(sum(sizes.values()))
    if not yes:
        print(f"\nNothing was deleted. --yes deletes these, and frees {total}.")
        return
    for deletable in sizes:
        deletable.delete()
    print(f"\nDeleted, which freed {total}.")


@app.command()
def doctor(
    folder: Annotated[Path, typer.Argument(help="Where runs will be kept; its storage is tested.")] = Path("runs"),
    nproc: Nproc = None,
    nodes: Nodes = None,
    cluster: Cluster = None,
    dry_run: DryRun = False,
) -> None:
    """Check the versions, collectives, storage, compiler, updates and resuming, on the ranks of a real run."""
    folder = folder.expanduser().absolute()
    if submission := submission_for(cluster, dry_run, folder, nproc=nproc, nodes=nodes):
        profile = submission.profile
        arguments = ["doctor", str(folder), f"--nodes={profile.nodes}", f"--nproc={profile.processes}"]
        submission.job("doctor", folder, arguments, "train", "nodes", options={"time": "20"})
        return

    from pipeline.execute.doctor import run_doctor
    from pipeline.execute.launch import Placement

    run_doctor(folder, placement := Placement.from_options(nproc, nodes))
    if not placement.node:
        print("All checks passed.")
