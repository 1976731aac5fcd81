"""A data folder while it is being made: the plan, and a receipt for each piece of finished work.

A receipt is written after the files that it stands for, so a run that dies at any point leaves nothing half trusted.
"""

import errno
import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from data_prep.manifest import FORMAT_VERSION, SPLITS, WORK
from looped_common.errors import UserError
from looped_common.files import read_json, read_text, write_json, write_text
from looped_common.progress import note

RecordT = TypeVar("RecordT", bound=BaseModel)

_OURS = ("lock", "plan.lock", "plan.json", "fallback.txt", "tasks", "shards")


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / WORK

    def load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        path = self.root / f"{name}.json"
        try:
            return kind.model_validate(read_json(path, FORMAT_VERSION)) if path.exists() else None
        except ValidationError as error:
            raise UserError(f"{path}: damaged; delete it and run the command again") from error

    def save(self, name: str, record: BaseModel) -> None:
        write_json(self.root / f"{name}.json", {"format_version": FORMAT_VERSION} | record.model_dump(mode="json"))

    @property
    def fallback_reason(self) -> str | None:
        """Why gigatoken was given up, once any worker on any node has given it up."""
        path = self.root / "fallback.txt"
        return read_text(path) if path.exists() else None

    def fall_back(self, reason: str) -> None:
        if self.fallback_reason is None:
            write_text(self.root / "fallback.txt", reason)

    def is_foreign(self) -> bool:
        """Whether somebody else's files have the workspace's name. It gets deleted, so this is asked first."""
        return self.root.is_file() or any(path.name not in _OURS for path in self.root.glob("[!.]*"))

    def remove_temporary_files(self) -> None:
        """What killed writers left. Only for the holder of the exclusive lock."""
        for pattern in (".*.json.*.tmp", *(f"{split}/.*.tmp" for split in SPLITS), f"{WORK}/**/.*.tmp"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def remove(self) -> None:
        # On NFS the open lock file keeps its folder alive; the next command removes what is left.
        shutil.rmtree(self.root, ignore_errors=True)


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock that the system releases when this process dies, where the file system has locks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a+b") as file:
        try:
            fcntl.lockf(file, mode | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            note(f"waiting for another process that is working in {path.parent}")
            fcntl.lockf(file, mode)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
