"""`looped analyze`, `looped overlay` and `looped lens`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from looped_common.errors import UserError
from looped_common.privacy import is_location, last_name
from looped_common.progress import note
from looped_common.settings import parse_numbers
from pipeline.cli.generate import Device, Model, Precision
from pipeline.cli.shared import AllowChangedCode, MaskDocuments, Mix, Nproc, System, TrustCode, from_options

app = typer.Typer()

Lags = Annotated[str | None, typer.Option(help="The lags to summarise. Default: 1-6, as far as they exist.")]


@app.command("analyze")
def analyze_model(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model folder, a checkpoint or a finished run.")],
    out: Annotated[Path, typer.Option(help="The folder for the tables and pictures.")],
    data: Annotated[Path | None, typer.Option(help="Prepared data. Its validation split is read.")] = None,
    mix: Mix = None,
    mask_documents: MaskDocuments = None,
    loops: Annotated[
        int | None, typer.Option(help="The loop count of the analysed pass. Default: 3K; 1 for NonLoop.")
    ] = None,
    sequences: Annotated[int | None, typer.Option(help="Take the first N sequences. Default: 49.")] = None,
    lags: Lags = None,
    precision: Annotated[str, typer.Option(help="fp32, or bf16, whose rounding blurs small responses.")] = "fp32",
    angle_unit: Annotated[str, typer.Option(help="pi (angles from 0 to 1) or radians.")] = "pi",
    variance_ratio: Annotated[str, typer.Option(help="Divide the variances' means, or per token: tokens.")] = "means",
    confidence: Annotated[float, typer.Option(help="The level of the intervals.")] = 0.95,
    resamples: Annotated[int, typer.Option(help="Bootstrap resamples of the sequences.")] = 2000,
    seed: Annotated[int, typer.Option(help="Seeds the resampling.")] = 0,
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
    nproc: Nproc = None,
) -> None:
    """Measure how the state moves from loop to loop, and how each block responds when an earlier one is skipped."""
    from pipeline.analyze import AnalysisRequest, analyze
    from pipeline.analyze.request import holds_measurements
    from pipeline.analyze.run import check, print_summary
    from pipeline.runtime.devices import process_count, run_on_ranks
    from pipeline.runtime.results import launching

    chosen = None if lags is None else parse_numbers(lags, "--lags")
    request = from_options(AnalysisRequest, context.params | {"lags": chosen})
    if "RANK" not in os.environ and (processes := process_count(nproc)) > 1:
        record, _ = check(request)  # so that bad input is one line here, not a report from each rank
        if allow_changed_code or not holds_measurements(request.out, record):
            with launching(request.out):
                raise typer.Exit(run_on_ranks(processes, request.arguments()))
    if analysis := analyze(request):
        print_summary(analysis)
        note(f"Tables and pictures are in {out}")


@app.command()
def overlay(
    analyses: Annotated[list[Path], typer.Argument(help="Folders from `looped analyze`. The first is the baseline.")],
    out: Annotated[Path, typer.Option(help="The folder for the pictures and differences.csv.")],
    name: Annotated[
        list[str] | None, typer.Option(help="Once for each folder. Default: its path, or the end of an absolute one.")
    ] = None,
    lags: Lags = None,
) -> None:
    """Draw several analysed models together, with their relative differences."""
    names = name or [last_name(path) if is_location(path) else path for path in map(str, analyses)]
    if len(set(names)) != len(names) or len(names) != len(analyses):
        raise UserError(f"--name: give {len(analyses)} different names, one for each folder")
    chosen = None if lags is None else parse_numbers(lags, "--lags")

    from pipeline.analyze import write_overlay

    for difference in write_overlay(dict(zip(names, analyses, strict=True)), out, chosen):
        measure = "C" if difference.measure == "c" else "raw response"
        print(f"{difference.name} against {difference.baseline}, {measure}: {difference}")
    note(f"Pictures are in {out}")


@app.command()
def lens(
    context: typer.Context,
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="The text to look at.")] = None,
    out: Annotated[Path | None, typer.Option(help="Also write lens.csv and lens.png into this folder.")] = None,
    loops: Annotated[int | None, typer.Option(help="The last loop to show. Default: K.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    system: System = None,
    data: Annotated[Path | None, typer.Option(help="In place of --prompt: a generated task's folder.")] = None,
    difficulty: Annotated[int | None, typer.Option(help="Of the item. Default: the hardest in training.")] = None,
    item: Annotated[int, typer.Option(help="Which held-out item of that difficulty, from 0.")] = 0,
    device: Device = None,
    precision: Precision = "auto",
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
) -> None:
    """Show the prediction at each position after each loop."""
    from looped_common.charts import save_figure
    from looped_common.tables import show
    from pipeline.analyze.lens import PICTURE, TABLE, LensRequest, look
    from pipeline.analyze.lens_views import draw_lens, lens_table

    out = out and out.expanduser()
    found, horizon = look(from_options(LensRequest, context.params | {"out": out}))
    for part in lens_table(found, shutil.get_terminal_size((400, 0)).columns):
        show(part)
    if out:
        save_figure(draw_lens(found, horizon), out / PICTURE)
        note(f"Wrote {out / TABLE} and {out / PICTURE}")
