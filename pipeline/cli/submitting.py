"""`--cluster` and `--dry-run`, which several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING

from looped_common.errors import UserError

if TYPE_CHECKING:
    from pipeline.execute.submission import Submission


def submission_for(cluster: str | None, dry_run: bool, root: Path, **local_options: object) -> "Submission | None":
    """None if the command is to run here. `local_options` are those that a profile decides instead."""
    if cluster is None:
        if dry_run:
            raise UserError("--dry-run: prints job scripts, so it needs --cluster")
        return None
    if given := [name for name, value in local_options.items() if value]:
        raise UserError(f"--{given[0]}: cannot be combined with --cluster, whose profile decides it")

    from pipeline.execute.profile import load_profile
    from pipeline.execute.submission import Submission

    return Submission(load_profile(cluster), root, dry_run)
