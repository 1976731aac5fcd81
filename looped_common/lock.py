"""One writer per folder, across nodes.

`flock` ends with its process, but some shared file systems honour it only within a node. So the holder also beats: it
touches the file, and a holder on another node counts as alive for as long as the file keeps changing.
"""

import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import IO, Self

from looped_common.errors import UserError

BEAT_SECONDS = 5.0
_SILENT_BEATS = 6


class LockHeld(UserError):
    pass


class WriterLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._released = Event()

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+", encoding="utf-8")
        try:
            self._acquire()
        except BaseException:
            self._file.close()
            raise
        self._heart = Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError), self._file:
            self._file.truncate(0)

    def _acquire(self) -> None:
        locked = _try_flock(self._file)
        if locked is False:
            time.sleep(0.2)  # `is_held` takes the lock for an instant
            locked = _try_flock(self._file)
        holder = _read_holder(self._path)
        if locked is False or (_is_out_of_sight(holder, locked) and self._keeps_beating()):
            who = f"process {holder.get('pid')} on {holder.get('host')}"
            raise LockHeld(f"{self._path.parent}: is in use by {who}; wait for it to end, or stop it")
        self._file.truncate(0)
        self._file.write(json.dumps({"host": socket.gethostname(), "pid": os.getpid()}))
        self._file.flush()

    def _keeps_beating(self) -> bool:
        """Watches the file instead of trusting the clock, which may differ between nodes."""
        first = _last_beat(self._path)
        for _ in range(10 * _SILENT_BEATS):
            time.sleep(BEAT_SECONDS / 10)
            if _last_beat(self._path) != first:
                return bool(_read_holder(self._path))
        return False

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file.fileno())


def is_held(path: Path) -> bool:
    """A quick answer for display and scheduling; only taking the lock is certain."""
    if not (holder := _read_holder(path)):
        return False
    with path.open(encoding="utf-8") as file:
        locked = _try_flock(file, fcntl.LOCK_SH)
    is_fresh = time.time() - _last_beat(path) < _SILENT_BEATS * BEAT_SECONDS
    return locked is False or (_is_out_of_sight(holder, locked) and is_fresh)


def _try_flock(file: IO[str], kind: int = fcntl.LOCK_EX) -> bool | None:
    """None if the file system has no such locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _is_out_of_sight(holder: dict[str, object], locked: bool | None) -> bool:
    """Whether someone claims the lock whom `flock` may not know about."""
    return bool(holder) and (locked is None or holder.get("host") != socket.gethostname())


def _read_holder(path: Path) -> dict[str, object]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _last_beat(path: Path) -> float:
    with path.open("rb") as file:  # opening makes NFS refresh what it knows of the file
        return os.fstat(file.fileno()).st_mtime
