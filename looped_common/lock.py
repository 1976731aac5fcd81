"""One writer per folder, across nodes.

`flock` ends with its process, but some shared file systems honour it only within a node, and some not at all. So the
holder also writes its name into the file and keeps a heartbeat: it counts as alive while it keeps touching the file.
"""

import json
import os
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event, Thread
from typing import IO, Self

import filelock

from looped_common.errors import UserError
from looped_common.files import is_visible
from looped_common.progress import note

BEAT_SECONDS = 5.0
_SILENT_BEATS = 6
_RETRY_SECONDS = 0.2

Holder = dict[str, object]


class LockHeld(UserError):
    pass


class WriterLock:
    """If the lock is held, raises LockHeld naming the holder or, with `wait`, names the holder and waits."""

    def __init__(self, path: Path, *, wait: bool = False) -> None:
        self._path, self._wait = path, wait

    def __enter__(self) -> Self:
        tries = 0
        while (holder := self._try()) is not None:
            tries += 1
            if tries == 2:  # not on the first try, as `is_held` takes the lock for an instant
                who = f"process {holder.get('pid')} on {holder.get('host')}" if holder else "another process"
                if not self._wait:
                    raise LockHeld(f"{self._path.parent}: is in use by {who}; wait for it to end, or stop it")
                note(f"{self._path.parent}: is in use by {who}; waiting for it")
            time.sleep(_RETRY_SECONDS)
        self._released = Event()
        self._heartbeat = Thread(target=self._beat, daemon=True)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(OSError), self._file:
            self._file.truncate(0)
            filelock.unlock_descriptor(self._file.fileno())  # a forked child may still have the file open

    def _try(self) -> Holder | None:
        """Take the lock, or else say who has it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # A holder may delete the lock's folder as its last act, at any point in this block.
        with suppress(FileNotFoundError), ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("a+", encoding="utf-8"))
            locked, holder = _try_flock(self._file), _read_holder(self._path)
            if locked is False or (_is_unknown_to_flock(holder, locked) and self._keeps_beating()):
                return holder
            if self._sign(replacing=holder):
                stack.pop_all()
                return None
        return _read_holder(self._path)

    def _sign(self, replacing: Holder) -> bool:
        """Write this process into the file. Of two racing nodes only one does, as creating a file is exclusive."""
        turn = self._path.with_name(f".{self._path.name}.signing")
        with filelock.SoftFileLease(turn, lease_duration=30):
            is_current = os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
            if not is_current or _read_holder(self._path) != replacing:
                return False
            self._file.truncate(0)
            self._file.write(json.dumps({"host": socket.gethostname(), "pid": os.getpid()}))
            self._file.flush()
            os.fsync(self._file.fileno())  # otherwise NFS keeps the signature on this node
        return True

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
    if not is_visible(path) or not (holder := _read_holder(path)):
        return False
    with path.open(encoding="utf-8") as file:
        locked = _try_flock(file)
    is_fresh = time.time() - _last_beat(path) < _SILENT_BEATS * BEAT_SECONDS
    return locked is False or (_is_unknown_to_flock(holder, locked) and is_fresh)


def _try_flock(file: IO[str]) -> bool | None:
    """None if the file system has no such locks."""
    try:
        return filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return None


def _is_unknown_to_flock(holder: Holder, locked: bool | None) -> bool:
    """Whether the lock has a holder that `flock` may not know about."""
    return bool(holder) and (locked is None or holder.get("host") != socket.gethostname())


def _read_holder(path: Path) -> Holder:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _last_beat(path: Path) -> float:
    with path.open("rb") as file:  # opening makes NFS refresh what it knows of the file
        return os.fstat(file.fileno()).st_mtime
