"""`looped generate, export, import and latency`."""

import typer

app = typer.Typer()
