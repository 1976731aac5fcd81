"""Arguments that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings that replace the file's, such as train.seed=1.", metavar="[KEY=VALUE]..."),
]
Nproc = Annotated[int | None, typer.Option(help="Processes on this node. Default: one per GPU, or one on a CPU.")]
Nodes = Annotated[int | None, typer.Option(help="Inside a Slurm allocation: use this many of its nodes, through srun.")]
Cluster = Annotated[str | None, typer.Option(metavar="PROFILE", help="Submit to Slurm with this cluster profile.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="With --cluster: print the job scripts, and submit nothing.")]
