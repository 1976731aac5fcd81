"""`looped export` and `looped import`."""

from pathlib import Path
from typing import Annotated

import typer

from looped_common.settings import parse_numbers
from pipeline.cli.generate import Model

app = typer.Typer()


@app.command()
def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    unroll: Annotated[int | None, typer.Option(help="Write a stock Llama or Qwen3 that runs this many loops.")] = None,
    loops: Annotated[int | None, typer.Option(help="The export's default loop count. Default: K.")] = None,
    scores: Annotated[Path | None, typer.Option(help="An evaluation for the card. Default: the run's.")] = None,
) -> None:
    """Write a folder that transformers loads without Looped."""
    from pipeline.convert.exporting import export_model

    difference = export_model(model, out, unroll, loops, scores)
    print(f"Wrote {out}. Loaded by transformers, its logits differ from the original's by at most {difference:.2g}.")


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(metavar="HF_MODEL", help="A Llama or Qwen3: a folder, or a Hub name.")],
    out: Annotated[Path, typer.Argument(help="The model folder to create.")],
    layout: Annotated[str | None, typer.Option(help="Such as 4+4x5+4. Default: every layer, run once.")] = None,
    core: Annotated[str, typer.Option(help="'average', or the core's layers, such as 12-15 or 8,14.")] = "average",
    eos_token: Annotated[str | None, typer.Option(help="The document separator. Default: the model's.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
) -> None:
    """Make a Looped model from a transformers checkpoint."""
    chosen = None if core == "average" else parse_numbers(core, "--core")

    from pipeline.convert.importing import import_model
    from pipeline.model import ModelFolder

    made_of = import_model(source, out, layout, chosen, eos_token, revision)
    if layout is not None:
        for index, layers in enumerate(made_of):
            print(f"core.{index}: {'layer' if len(layers) == 1 else 'mean of layers'} {', '.join(map(str, layers))}")
    written = ModelFolder.open(out)
    print(f"Wrote {out}: layout {written.config.layout}, document separator {written.eos_token or 'none'}")
