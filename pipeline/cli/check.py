"""`looped check`."""

from typing import Annotated

import typer

from looped_common.errors import UserError
from looped_common.progress import warn
from pipeline.cli.shared import Overrides

app = typer.Typer()


@app.command()
def check(
    name: Annotated[str, typer.Argument(metavar="CONFIG", help="A file, a built-in config or an arm's name.")],
    overrides: Overrides = None,
) -> None:
    """Test a config's model, objective and optimizer at a tiny width, in seconds and without data."""
    from looped_common.settings import parse_overrides
    from pipeline.study.lookup import load_config
    from pipeline.train.check import run_checks

    config, failed = load_config(name, parse_overrides(overrides or [])), []
    for caution in config.cautions():
        warn(caution)
    for finding in run_checks(config):
        print(f"{finding.verdict:<5} {finding.name:<14} {finding.detail}", flush=True)
        failed += [finding.name] if finding.verdict == "FAIL" else []
    if failed:
        raise UserError(f"{name}: failed the checks of {', '.join(failed)}")
