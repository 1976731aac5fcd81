"""Arguments that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings that replace the file's, such as train.seed=1.", metavar="[KEY=VALUE]..."),
]
Nproc = Annotated[int | None, typer.Option(help="Processes on this node. Default: one per GPU, or one on a CPU.")]
