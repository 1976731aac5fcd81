"""`looped study`, `looped report` and `looped demo`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from looped_common.errors import UserError
from looped_common.tables import one_line, show
from pipeline.cli.shared import Cluster, DryRun, Overrides, submission_for

if TYPE_CHECKING:
    from pipeline.runtime.study_folder import StudyFolder

app = typer.Typer()


@app.command()
def demo(
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="GLOB", help="Text to train on. Default: Python's own documentation."),
    ] = None,
    task_data: Annotated[Path | None, typer.Option(help="Also score a sample of the tasks in this folder.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the data, the runs and the report.")] = Path("runs/demo"),
    overrides: Overrides = None,
) -> None:
    """Run a whole study of tiny models, in minutes and without a network."""
    from looped_common.settings import parse_overrides
    from pipeline.study.demo import run_demo

    for folder in run_demo(inputs or [], task_data, out.expanduser(), parse_overrides(overrides or [])):
        _conclude(folder)


@app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="STUDY", help="A study file, or a built-in one such as history.")],
    overrides: Overrides = None,
    jobs: Annotated[int | None, typer.Option(help="Runs at once. Default: what fits, and ends soonest.")] = None,
    nproc: Annotated[
        int | None, typer.Option(help="Ranks of each run. Default: its share of the GPUs, or one.")
    ] = None,
    cluster: Cluster = None,
    dry_run: DryRun = False,
) -> None:
    """Take every arm and seed through data, training, evaluation, analysis and the report. Skips what is done."""
    from looped_common.settings import parse_overrides
    from pipeline.study.arms import load_study, make_imports
    from pipeline.study.running import run_study, submit_study

    changes = parse_overrides(overrides or [])
    if not dry_run:
        make_imports(name, changes)
    found = load_study(name, changes)
    if submission := submission_for(cluster, dry_run, found.root, nproc=nproc, jobs=jobs):
        _refuse_failures(submit_study(found, submission))
    else:
        _conclude(run_study(found, jobs, nproc))


@app.command("after-trials", hidden=True)
def after_trials(folder: Path) -> None:
    """The Slurm job that follows a study's trials: it picks each arm's best, and submits the rest."""
    from pipeline.study.running import submit_after_trials

    _refuse_failures(submit_after_trials(folder))


@app.command()
def report(
    which: Annotated[
        str, typer.Argument(metavar="STUDY", help="A study's name or folder, or a folder of runs.")
    ] = "runs",
) -> None:
    """Write the report of a study that has been started, from whatever results it has so far."""
    from pipeline.runtime.finder import find_studies
    from pipeline.study.report import write_report
    from pipeline.tracking import try_sync

    found = find_studies(Path(which).expanduser())
    found = found or [each for each in find_studies(Path("runs")) if each.name in (which, Path(which).stem)]
    if not found:
        raise UserError(f"{which}: holds no study, and none in runs/ has that name; start one with `looped study`")
    for folder in found:
        write_report(folder)
        try_sync(folder.path)
        _summarize(folder)


def _conclude(folder: "StudyFolder") -> None:
    _summarize(folder)
    _refuse_failures(folder)


def _summarize(folder: "StudyFolder") -> None:
    from pipeline.study.report import PAGE, read_answers, summary_table
    from pipeline.tracking import ui_command

    show(summary_table(folder))
    plots = [*folder.report.glob("*_depth.png"), *folder.report.glob("validation_loss.png")]
    if plots:
        print(f"Plot:   {plots[0]}")
    print(f"Report: {folder.report / PAGE}\nMLflow: {_as_started(ui_command(folder.path))}")
    for answer in read_answers(folder):
        show(one_line(answer))


def _as_started(command: str) -> str:
    """`command` with the program spelled as it was started: `make demo` runs .venv/bin/looped, not on the PATH."""
    if shutil.which("looped"):
        return command
    program = [sys.executable, "-m", "pipeline"] if sys.argv[0].endswith(".py") else sys.argv[:1]
    return shlex.join(program) + command.removeprefix("looped")


def _refuse_failures(folder: "StudyFolder") -> None:
    if failed := [member for member in folder.everyone if member.error]:
        first = f"{failed[0].label}: {failed[0].error}"
        raise UserError(f"{len(failed)} of {len(folder.everyone)} runs could not be done; the first is {first}")
