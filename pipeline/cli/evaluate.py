"""`looped eval` and `looped fetch-tasks`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from looped_common.progress import note
from pipeline.cli.shared import (
    AllowChangedCode,
    Cluster,
    DryRun,
    MaskDocuments,
    Mix,
    Nproc,
    System,
    TrustCode,
    from_options,
    submission_for,
)

app = typer.Typer()


@app.command("eval")
def evaluate_model(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model folder, a checkpoint or a finished run.")],
    out: Annotated[Path, typer.Option(help="The folder for the results. Work already in it is reused.")],
    loops: Annotated[str | None, typer.Option(help="Such as 1-21 or 1,7,14. Default: 1 to 3K.")] = None,
    tasks: Annotated[
        str | None,
        typer.Option(
            help="Tasks, groups or .yaml files, separated by commas. Default: all; none with --data or --text."
        ),
    ] = None,
    task_data: Annotated[Path | None, typer.Option(help="Read the tasks' data from this folder, not the Hub.")] = None,
    data: Annotated[Path | None, typer.Option(help="Prepared data: its validation loss and generated task.")] = None,
    mix: Mix = None,
    mask_documents: MaskDocuments = None,
    share: Annotated[float | None, typer.Option(hidden=True)] = None,  # a tuned study's jobs pass it
    limit: Annotated[int | None, typer.Option(help="Score only the first N items of each task.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(help="Examples before each item. Default: the task's.")] = None,
    fewshot_seed: Annotated[int | None, typer.Option(help="Draws the examples. Default: lm-eval's 1234.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each item in the model's chat template.")] = False,
    system: System = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Files for the loss and bits per byte. May be repeated.")
    ] = None,
    text_column: Annotated[str, typer.Option(help="The column of those files that holds the text.")] = "text",
    text_encoding: Annotated[str | None, typer.Option(help="Their encoding, if not UTF-8.")] = None,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also score the run's kept checkpoints.")] = False,
    exit_thresholds: Annotated[
        str | None, typer.Option(help="For a model with an exit gate; or none. Default: 0.1,0.3,0.5,0.7,0.9.")
    ] = None,
    kv_budget: Annotated[
        str | None, typer.Option(help="Also score with the loops sharing this many cache slots, such as 1 or 1,2.")
    ] = None,
    exit_kl: Annotated[
        str | None, typer.Option(help="Also score early exit at these KL thresholds, such as 0.1,0.01.")
    ] = None,
    exit_min_loops: Annotated[int | None, typer.Option(help="With --exit-kl: the fewest loops. Default: 2.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Score everything again, and reuse nothing.")] = False,
    sequences: Annotated[int | None, typer.Option(help="Validation sequences. Default: --limit, or all.")] = None,
    bbh_subtasks: Annotated[str | None, typer.Option(help="Names, or all. Default: the study's 14.")] = None,
    headline: Annotated[str, typer.Option(help="The metric that groups average: auto, acc or acc_norm.")] = "auto",
    precision: Annotated[str, typer.Option(help="auto (bf16 on a GPU), bf16 or fp32.")] = "auto",
    batch_tokens: Annotated[int | None, typer.Option(help="Default: 16384 on a GPU, 1024 on a CPU.")] = None,
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
    nproc: Nproc = None,
    cluster: Cluster = None,
    dry_run: DryRun = False,
) -> None:
    """Score a model at many loop counts: lm-eval's tasks, validation loss, and the loss on any text."""
    from pipeline.evaluate import EvalRequest, evaluate
    from pipeline.evaluate.display import print_scores

    request = from_options(EvalRequest, context.params)

    from pipeline.evaluate.run import make_plan
    from pipeline.execute.jobs import submit_evaluation
    from pipeline.runtime.devices import process_count, run_on_ranks
    from pipeline.runtime.results import launching
    from pipeline.runtime.scores import read_exit_scores, read_stepwise_scores
    from pipeline.tracking import try_sync

    if submission := submission_for(cluster, dry_run, Path("runs"), nproc=nproc):
        submit_evaluation(submission, request)
        return
    if "RANK" not in os.environ and (processes := process_count(nproc)) > 1:
        make_plan(request)  # so that bad input is one line here, not a report from each rank
        with launching(request.out):
            raise typer.Exit(run_on_ranks(processes, request.arguments()))
    if scores := evaluate(request):
        print_scores(scores, read_exit_scores(request.out), read_stepwise_scores(request.out))
        note(f"Results are in {out}")
        try_sync(request.out)


@app.command("fetch-tasks")
def fetch_task_data(
    out: Annotated[Path, typer.Argument(help="The folder to give to `looped eval --task-data`.")],
    tasks: Annotated[str, typer.Option(help="Tasks, groups or .yaml files, separated by commas.")] = "all",
) -> None:
    """Copy the tasks' data and their shots from the Hub into a folder, for nodes without internet."""
    from pipeline.evaluate import EvalRequest

    request = from_options(EvalRequest, {"model": "", "out": out, "tasks": tasks, "bbh_subtasks": "all"})

    from pipeline.evaluate.lookup import find_definitions
    from pipeline.evaluate.sources import fetch_tasks

    fetch_tasks(find_definitions(request.task_names, request.bbh_subtasks), request.out, any_shots=True)
