"""`looped export` and `looped import`."""

from pathlib import Path
from typing import Annotated

import typer

from looped_common.progress import note
from looped_common.settings import parse_numbers
from pipeline.cli.generate import Device, Model
from pipeline.cli.shared import AllowChangedCode, TrustCode

app = typer.Typer()


@app.command()
def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    unroll: Annotated[int | None, typer.Option(help="Write a stock Llama or Qwen that runs this many loops.")] = None,
    loops: Annotated[int | None, typer.Option(help="The export's default loop count. Default: K.")] = None,
    scores: Annotated[Path | None, typer.Option(help="An evaluation for the card. Default: the run's.")] = None,
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
) -> None:
    """Write a folder that transformers loads without Looped."""
    from pipeline.convert.exporting import export_model

    difference = export_model(model, out, unroll, loops, scores, trust_code, allow_changed_code)
    print(f"Wrote {out}. Loaded by transformers, its logits differ from the original's by at most {difference:.2g}.")


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(metavar="HF_MODEL", help="A checkpoint's folder, or its name on the Hub.")],
    out: Annotated[Path, typer.Argument(help="The model folder to create.")],
    layout: Annotated[str | None, typer.Option(help="Such as 4+4x5+4. Default: the model as it is.")] = None,
    core: Annotated[str, typer.Option(help="'average', or the core's layers, such as 12-15 or 8,14.")] = "average",
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Keep every layer, and start each loop after the first as a no-op.")
    ] = False,
    eos_token: Annotated[str | None, typer.Option(help="The document separator. Default: the model's.")] = None,
    bos: Annotated[bool, typer.Option(help="Start each text with BOS if the model's tokenizer does.")] = True,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Report the loss on these files, before and after.")
    ] = None,
    text_column: Annotated[str, typer.Option(help="The column or key that holds the text.")] = "text",
    text_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to score.")] = 4096,
    device: Device = None,
) -> None:
    """Make a Looped model from a Llama, Qwen, Dory, Huginn, Ouro or Nanbeige checkpoint."""
    chosen = None if core == "average" else parse_numbers(core, "--core")

    from pipeline.convert.importing import import_model
    from pipeline.convert.sample import Sample
    from pipeline.model import ModelFolder

    sample = Sample(text, text_column, text_tokens, device) if text else None
    made_of = import_model(source, out, layout, chosen, eos_token, revision, sample, bos, lossless)
    if layout is not None:
        for index, layers in enumerate(made_of):
            print(f"core.{index}: {'layer' if len(layers) == 1 else 'mean of layers'} {', '.join(map(str, layers))}")
    written = ModelFolder.open(out)
    if loss := written.lineage.get("text_loss"):
        print(f"Loss on {loss['tokens']:,} tokens of the text: {loss['before']:.4f} before")
        for loops, value in loss["after"].items():
            print(f"  {value:.4f} after, at {loops} loop{'' if loops == '1' else 's'}")
    elif layout is not None:
        note("Add --text FILE to see what this layout costs in loss")
    print(f"Wrote {out}: layout {written.config.layout}, document separator {written.eos_token or 'none'}")
