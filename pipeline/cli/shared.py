"""What several commands share: their options, and turning those into settings or a submission."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from looped_common.errors import UserError
from looped_common.settings import SettingsT, validate

if TYPE_CHECKING:
    from pipeline.execute.jobs import Submission

Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings that replace the file's, such as train.seed=1.", metavar="[KEY=VALUE]..."),
]
Nproc = Annotated[int | None, typer.Option(help="Processes on this node. Default: one per GPU, or one on a CPU.")]
Nodes = Annotated[int | None, typer.Option(help="Inside a Slurm allocation: use this many of its nodes, through srun.")]
Cluster = Annotated[str | None, typer.Option(metavar="PROFILE", help="Submit to Slurm with this cluster profile.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="With --cluster: print the job scripts, and submit nothing.")]
Mix = Annotated[
    list[str] | None, typer.Option(metavar="DATA=WEIGHT", help="In place of --data: each folder of a mixture.")
]
MaskDocuments = Annotated[
    bool | None, typer.Option(help="Keep attention within each document of the data. Default: as in training.")
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="With --chat, the system prompt.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the plugins that the model carries.")]
AllowChangedCode = Annotated[
    bool, typer.Option("--allow-changed-code", help="Go on if the model no longer computes what it did when saved.")
]


def from_options(kind: type[SettingsT], options: Mapping[str, Any]) -> SettingsT:
    """The settings among `options`. An option that is None keeps its default."""
    given = {key: value for key, value in options.items() if key in kind.model_fields and value is not None}
    try:
        return validate(kind, given, "")
    except UserError as error:
        message = re.sub(r"^: (\w+)[.\d]*:", lambda key: f"--{key[1].replace('_', '-')}:", str(error))
        raise UserError(message.removeprefix(": ")) from error


def submission_for(cluster: str | None, dry_run: bool, root: Path, **local_options: object) -> "Submission | None":
    """None if the command is to run here. `local_options` are the options that a profile decides instead."""
    if cluster is None:
        if dry_run:
            raise UserError("--dry-run: prints job scripts, so it needs --cluster")
        return None
    if given := [name for name, value in local_options.items() if value]:
        raise UserError(f"--{given[0]}: cannot be combined with --cluster, whose profile decides it")

    from pipeline.execute.jobs import Submission
    from pipeline.execute.profile import load_profile

    return Submission(load_profile(cluster), root, dry_run)
