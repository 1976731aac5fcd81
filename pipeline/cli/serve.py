"""`looped generate, export, import and latency`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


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
    from pipeline.serve.importing import import_model

    origins = import_model(source, out, layout, core, eos_token, revision)
    if layout is not None:
        for block, layers in origins.items():
            print(f"{block:<11} {'layer' if len(layers) == 1 else 'mean of layers'} {', '.join(map(str, layers))}")
    print(f"Wrote {out}")
