"""Which store holds a folder, and the SQLite file that is the default."""

import os
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from looped_common.errors import UserError
from looped_common.lock import WriterLock, is_held
from pipeline.runtime.finder import ARTIFACTS, kind_of
from pipeline.runtime.scores import read_record
from pipeline.tracking.entries import reading, trainer_of, trainers_of_average

RUNS = Path("runs")
_DATABASE, _SQLITE = "mlflow.db", "sqlite:///"


@dataclass(frozen=True)
class RemoteStore:
    """A tracking server or a database server, which handles concurrent writers itself."""

    uri: str

    def __str__(self) -> str:
        return re.sub(r"//[^/]*@", "//", self.uri)  # without the password


@dataclass(frozen=True)
class EmbeddedStore:
    """An SQLite file. Its own locks cannot be trusted across hosts, so one host uses it at a time."""

    file: Path

    def __str__(self) -> str:
        return str(self.file.relative_to(Path.cwd()) if self.file.is_relative_to(Path.cwd()) else self.file)

    @property
    def uri(self) -> str:
        from sqlalchemy import URL

        return str(URL.create("sqlite", database=str(self.file)))

    @property
    def artifacts(self) -> Path:
        return self.file.with_name(ARTIFACTS)

    def exists(self) -> bool:
        return self.file.is_file() and self.file.stat().st_size > 0

    def ui_lock(self, host: str) -> Path:
        return self.file.with_name(f".mlflow-ui.{host}.lock")

    def ui_elsewhere(self) -> str | None:
        """Another host on which `looped ui` has the store open."""
        locks = self.file.parent.glob(self.ui_lock("*").name)
        hosts = (lock.stem.removeprefix(".mlflow-ui.") for lock in locks if is_held(lock))
        return next((host for host in hosts if host != socket.gethostname()), None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with WriterLock(self.file.with_name(".mlflow.lock"), wait=True):
            if host := self.ui_elsewhere():
                raise UserError(f"{self}: `looped ui` on {host} has it open and keeps it up to date; use or stop that")
            yield


Store = RemoteStore | EmbeddedStore


def find_store(folder: Path) -> Store:
    if not (uri := os.environ.get("MLFLOW_TRACKING_URI", "").strip()):
        return EmbeddedStore(_home(Path(os.path.normpath(folder.absolute()))).resolve() / _DATABASE)
    if uri.startswith(_SQLITE):
        return EmbeddedStore(Path(uri.removeprefix(_SQLITE)).resolve())
    return RemoteStore(uri)


def _home(folder: Path) -> Path:
    """The folder for the embedded store."""
    if folder.is_relative_to(RUNS.absolute()) or folder.resolve().is_relative_to(RUNS.resolve()):
        return RUNS
    kind = kind_of(folder)
    if kind == "evaluation":
        with suppress(UserError), reading(folder):
            if run := trainer_of(folder):
                return _home(run.path)
            if kind_of(model := Path(read_record(folder)["model"])) == "average":
                return _home(model)
    if kind == "average":
        with suppress(UserError), reading(folder):
            return _home(trainers_of_average(folder)[0].path)
    if kind is None and not (folder / _DATABASE).is_file() and (folder / RUNS).is_dir():
        return folder / RUNS
    for place in (folder, *folder.parents):
        # A store in a folder that all users share, such as /tmp, does not claim everything below it.
        if os.access(place / _DATABASE, os.W_OK) and not place.stat().st_mode & stat.S_ISVTX:
            return place
    if kind == "study" and folder.parent.name == "studies":
        return folder.parents[1]
    return folder.parent if kind or folder.name == "studies" else folder
