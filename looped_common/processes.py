"""How a process starts and ends."""

import atexit
import ctypes
import gc
import os
import signal
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def die_with_parent(how: int = signal.SIGKILL) -> None:
    """On Linux, have this process killed when its parent is, so that no orphan goes on writing."""
    if _LIBC is not None:
        _LIBC.prctl(_PR_SET_PDEATHSIG, how)


def collect_garbage_rarely() -> None:
    """Importing torch makes a million long-lived objects, and scanning them costs seconds at start and at exit."""
    gc.set_threshold(20_000, 10, 50)
    atexit.register(gc.freeze)


def exit_at_once(code: int) -> NoReturn:
    """Exit a rank without cleanup, which would wait on collectives that a failed rank never joins."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
