"""The command's entry point, and the one place where bad input becomes a line and an exit code."""

import os
import sys

import typer

from looped_common.progress import note
from pipeline.cli import analyze, data, evaluate, plan, serve, study, tracking, train

app = typer.Typer(
    help="Pretrain looped language models, and evaluate them at any depth.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")
for _commands in (study, plan, train, evaluate, analyze, serve, tracking):
    app.add_typer(_commands.app)


def main() -> None:
    for switch in ("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(switch, "true")
    try:
        app(prog_name="looped")
    except (ValueError, OSError) as error:
        # pipeline.model stands alone, so its error is known here by name rather than imported with torch.
        expected = isinstance(error, OSError) or {"UserError", "ModelError"} & {c.__name__ for c in type(error).mro()}
        if not expected or os.environ.get("LOOPED_DEBUG"):
            raise
        note(f"error: {error}")
        sys.exit(1)
