"""`looped sync` and `looped ui`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()
Folder = Annotated[Path, typer.Argument(help="A run, an evaluation, a study, or a folder that holds some.")]


@app.command()
def sync(
    folder: Folder = Path("runs"),
    restore_deleted: Annotated[
        bool, typer.Option("--restore-deleted", help="Bring back the runs that you deleted in MLflow.")
    ] = False,
) -> None:
    """Bring MLflow up to date with the run folders. It rebuilds a lost store."""
    from pipeline import tracking

    print(tracking.sync(folder.expanduser(), restore_deleted))


@app.command()
def ui(
    folder: Folder = Path("runs"),
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the first free one from 5000.")] = None,
) -> None:
    """Open MLflow's UI on this machine, and keep it up to date."""
    from pipeline import tracking

    tracking.serve_ui(folder.expanduser(), port)
