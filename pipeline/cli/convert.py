"""`looped export`, `looped import`, `looped spans` and `looped average`."""

from pathlib import Path
from typing import Annotated

import typer

from looped_common.progress import note
from looped_common.settings import parse_numbers
from looped_common.tables import print_table
from pipeline.cli.generate import Device, Model
from pipeline.cli.shared import AllowChangedCode, TrustCode

app = typer.Typer()

Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
TextColumn = Annotated[str, typer.Option(help="The column or key that holds the text.")]
TextTokens = Annotated[int, typer.Option(min=2, help="How much of the text to score.")]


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
    revision: Revision = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Report the loss on these files, before and after.")
    ] = None,
    text_column: TextColumn = "text",
    text_tokens: TextTokens = 4096,
    device: Device = None,
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
) -> None:
    """Make a Looped model from a looped export, or a Llama, Qwen, Dory, Huginn, Ouro or Nanbeige checkpoint."""
    chosen = None if core == "average" else parse_numbers(core, "--core")

    from pipeline.convert.importing import import_model
    from pipeline.convert.sample import Sample
    from pipeline.model import ModelFolder

    sample = Sample(text, text_column, text_tokens, device) if text else None
    made_of = import_model(
        source, out, layout, chosen, eos_token, revision, sample, bos, lossless, trust_code, allow_changed_code
    )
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


@app.command()
def spans(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint's folder or Hub name, or a plain import.")
    ],
    text: Annotated[list[str], typer.Option(metavar="GLOB", help="Held-out text.")],
    out: Annotated[Path, typer.Option(help="The folder for spans.csv and spans.png.")],
    loops: Annotated[int, typer.Option(min=2, max=64, help="How often a span runs.")] = 2,
    longest: Annotated[int, typer.Option(min=1, help="The most layers in a span.")] = 8,
    revision: Revision = None,
    text_column: TextColumn = "text",
    text_tokens: TextTokens = 4096,
    device: Device = None,
) -> None:
    """Rank the spans of a pretrained model's layers by what looping them costs, to choose a core."""
    from pipeline.convert.sample import Sample
    from pipeline.convert.spans import MAP, TABLE, cheapest_of_each_length, rank_spans

    sample = Sample(text, text_column, text_tokens, device)
    ranked = rank_spans(source, sample, out.expanduser(), loops, longest, revision)
    plain = ranked[0].loss - ranked[0].increase
    print(f"Without a loop, the loss is {plain:.4f}. Of {len(ranked)} spans, the cheapest of each length:")
    print_table(
        {
            "rank": span.rank,
            "layers": f"{span.first}-{span.last}",
            "layout": span.layout,
            "loss": f"{span.loss:.4f}",
            "increase": f"{span.increase:+.4f}",
            "95% interval": "" if span.low is None else f"[{span.low:+.4f}, {span.high:+.4f}]",
        }
        for span in cheapest_of_each_length(ranked)
    )
    print(f"All spans: {out / TABLE}\nMap:       {out / MAP}")
    note("Give a layout to `looped import --layout LAYOUT --lossless`")


@app.command()
def average(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL MODEL...", help="Model folders, checkpoints or runs.")],
    out: Annotated[Path, typer.Option(help="The model folder to create.")],
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
) -> None:
    """Average the weights of models of one shape and vocabulary."""
    from pipeline.convert.averaging import average_models
    from pipeline.tracking import try_sync

    average_models(models, out := out.expanduser(), trust_code, allow_changed_code)
    try_sync(out)
    print(f"Wrote {out}, the mean of {len(models)} models")
