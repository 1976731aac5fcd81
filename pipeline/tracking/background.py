"""Syncing on behalf of other commands, which it must never fail or hold up.

It happens in a child process: only a process can be stopped in the middle of a call to MLflow.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from looped_common.progress import warn
from pipeline.tracking.children import start
from pipeline.tracking.follower import INTERVAL_SECONDS
from pipeline.tracking.store import EmbeddedStore, find_store

# The longest waits, in seconds. A file may have to be created or queued for, but unlike a server it does not hang.
_SERVER_EXIT_WAIT, _FILE_EXIT_WAIT = 5.0, 60.0
_SERVER_WAIT, _FILE_WAIT = 60.0, 180.0


def try_sync(folder: Path) -> None:
    """`sync`, for the end of another command: it takes a bounded time, and a failure is one warning."""
    with _worker(folder, [], _SERVER_WAIT, _FILE_WAIT):
        pass


@contextmanager
def mirroring(run_dir: Path, interval: float = INTERVAL_SECONDS) -> Iterator[None]:
    """Mirror the run every `interval` seconds while the block lasts, and once at its end."""
    with _worker(run_dir, [str(interval)], _SERVER_EXIT_WAIT, _FILE_EXIT_WAIT):
        yield


@contextmanager
def _worker(folder: Path, options: list[str], server_wait: float, file_wait: float) -> Iterator[None]:
    worker, is_embedded = None, False
    try:
        is_embedded = isinstance(find_store(folder), EmbeddedStore)
        # Jobs end on many nodes at once, and no shared file system makes that safe for SQLite.
        if not (is_embedded and os.environ.get("SLURM_JOB_ID")):
            pipe, log = subprocess.PIPE, None if os.environ.get("LOOPED_DEBUG") else subprocess.DEVNULL
            worker = start("worker", [str(folder.absolute()), *options], {}, stdin=pipe, stdout=pipe, stderr=log)
    except Exception as error:
        _warn(str(error))
    try:
        yield
    finally:
        if worker:
            _finish(worker, file_wait if is_embedded else server_wait)


def _finish(worker: subprocess.Popen[bytes], seconds: float) -> None:
    with worker:
        try:
            output, _ = worker.communicate(timeout=seconds)  # the end of its input asks for the last sync
            if worker.returncode:
                lines = output.decode(errors="replace").splitlines()
                _warn(lines[-1] if lines else f"the sync ended with code {worker.returncode}")
        except subprocess.TimeoutExpired:
            _warn(f"the sync took more than {seconds:g} s")
        finally:
            worker.kill()


def _warn(problem: str) -> None:
    warn(f"{problem}. Nothing is lost: `looped sync` will bring MLflow up to date")
