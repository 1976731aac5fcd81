"""`looped analyze`."""

import typer

app = typer.Typer()
