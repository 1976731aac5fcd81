"""`looped train`."""

import typer

app = typer.Typer()
