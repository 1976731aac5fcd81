"""One rank of a training run: `python -m pipeline.train.worker CONFIG [key=value ...]`, under accelerate."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from looped_common.errors import UserError
from looped_common.files import NFS_DELAY, is_visible
from looped_common.processes import collect_garbage_rarely, die_with_parent, exit_at_once
from looped_common.progress import note
from looped_common.settings import Tree, find_config, parse_overrides

if TYPE_CHECKING:
    from pipeline.train.config import RunConfig


def import_deepspeed() -> None:
    """Call this before anything else imports DeepSpeed, to skip seconds of work for parts that we never use."""
    collect_garbage_rarely()
    modules: dict[str, Any] = sys.modules  # None there makes an import fail, which DeepSpeed tolerates
    modules.setdefault("mlflow", None)  # DeepSpeed imports it for its autotuner
    import deepspeed

    if modules["mlflow"] is None:
        del modules["mlflow"]
    compiler = deepspeed.runtime.compiler
    compiler.compile = lambda: compiler.dummy_decorator  # otherwise importing DeepSpeed's Muon loads torch's compiler
    deepspeed.ops.__compatible_ops__ = {}  # skip probing for each op; only a CPU's inference op reads this


def _read_config(name: str, overrides: Tree) -> "RunConfig":
    from pipeline.train.config import build_config
    from pipeline.train.job import read_config_layers

    return build_config([*read_config_layers(find_config(name)), overrides], name)


def main(load_config: Callable[[str, Tree], "RunConfig"] = _read_config) -> int:
    die_with_parent()
    signalled = Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: signalled.set())
    stop_file = os.environ.get("LOOPED_STOP_FILE")

    # Imported only now, so that a signal during these slow imports is not fatal.
    import_deepspeed()
    from pipeline.model import ModelError
    from pipeline.train.engine import connect
    from pipeline.train.loop import run_attempt

    def should_stop() -> bool:
        return signalled.is_set() or bool(ranks.is_main and stop_file and is_visible(Path(stop_file)))

    try:
        if stop_file:  # `looped train` has just written the config, perhaps on another node
            is_visible(Path(sys.argv[1]), NFS_DELAY)
        config = load_config(sys.argv[1], parse_overrides(sys.argv[2:]))
        ranks = connect(config.train.timeout_minutes)
        outcome, reason = run_attempt(config, ranks, should_stop)
    except (UserError, ModelError) as error:
        note(f"error: {error}")
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    if stop_file:  # `looped train` launched us, and reports the outcome itself
        return 0
    if ranks.is_main:
        note(f"{outcome}: {reason}")
    return int(outcome == "diverged")


if __name__ == "__main__":
    exit_at_once(main())
