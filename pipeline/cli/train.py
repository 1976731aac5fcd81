"""`looped train`."""

from typing import Annotated

import typer

from pipeline.cli.arguments import Nproc, Overrides

app = typer.Typer()


@app.command()
def train(config: Annotated[str, typer.Argument()], overrides: Overrides = None, nproc: Nproc = None) -> None:
    from looped_common.bundled import find_config
    from looped_common.settings import parse_overrides, read_layers
    from pipeline.study.launch import check_job, launch
    from pipeline.train.config import build_config

    job = check_job(
        build_config([*read_layers(find_config(config)), parse_overrides(overrides or [])], config), nproc or 1
    )
    print(launch(job, nproc or 1).reason)
