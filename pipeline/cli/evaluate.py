"""`looped eval`."""

import typer

app = typer.Typer()
