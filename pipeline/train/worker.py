"""What `accelerate launch` starts on each rank: `python -m pipeline.train.worker CONFIG [key=value ...]`."""

import os
import signal
import sys
import traceback
from pathlib import Path
from threading import Event

from looped_common.bundled import find_config
from looped_common.errors import UserError
from looped_common.processes import die_with_parent
from looped_common.progress import note
from looped_common.settings import parse_overrides, read_layers


def main() -> int:
    die_with_parent()
    signalled = Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: signalled.set())
    stop_file = os.environ.get("LOOPED_STOP_FILE")

    # Imported only now, so that a signal during these slow imports is not fatal.
    from pipeline.model import ModelError
    from pipeline.train.config import build_config
    from pipeline.train.engine import connect
    from pipeline.train.loop import run_attempt

    def should_stop() -> bool:
        return signalled.is_set() or bool(ranks.is_main and stop_file and Path(stop_file).exists())

    try:
        config = build_config([*read_layers(find_config(sys.argv[1])), parse_overrides(sys.argv[2:])], sys.argv[1])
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
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # an orderly exit would wait on collectives that a failed rank never joins
