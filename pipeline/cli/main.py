"""The command's entry point, and the one place where bad input becomes a line and an exit code."""

import io
import os
import sys
from typing import Annotated

import typer

from looped_common import __version__
from looped_common.errors import UserError
from looped_common.processes import collect_garbage_rarely
from looped_common.progress import note
from pipeline.cli import analyze, check, convert, data, evaluate, generate, plan, study, tracking, train

app = typer.Typer(
    help="Pretrain looped language models, and evaluate them at any depth.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")
for _commands in (study, plan, check, train, evaluate, analyze, generate, convert, tracking):
    app.add_typer(_commands.app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"looped {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    collect_garbage_rarely()
    for switch in ("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(switch, "true")
    # By default torch's idle threads spin 300 times as long, which on shared cores starves the busy threads.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal without UTF-8 gets escapes, as it does on stderr
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="looped")
    except Exception as error:
        if os.environ.get("LOOPED_DEBUG") or not (message := _for_the_user(error)):
            raise
        note(f"error: {message}")
        sys.exit(1)


def _for_the_user(error: Exception) -> str | None:
    if isinstance(error, UserError | OSError):
        return str(error)
    from pipeline.model import ModelError  # last, since it brings torch
    from pipeline.model.registry import blame_plugin

    return str(error) if isinstance(error, ModelError) else blame_plugin(error)
