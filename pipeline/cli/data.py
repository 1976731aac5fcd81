"""`looped data`."""

import typer

app = typer.Typer(help="Turn text into token shards.", no_args_is_help=True)
