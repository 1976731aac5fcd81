"""Output folders that appear whole or not at all, and never replace anything."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.lock import LockHeld, WriterLock, is_held

_PREFIX, _LOCK = "unfinished_", "writer.lock"


def refuse_existing(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path}: already exists, and nothing is overwritten; name a new folder or remove this one")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `path` only if the block succeeds."""
    target = path.resolve()
    for other in target.parent.glob(_PREFIX + "[0-9a-f]" * 32):
        if not is_held(other / _LOCK):  # the command that made it was killed
            with suppress(LockHeld, OSError), _workspace(other):
                pass
    with _workspace(target.with_name(_PREFIX + sha256_json(target.name)[:32])) as workspace:
        refuse_existing(path)
        staging = workspace / (_PREFIX + uuid.uuid4().hex)  # transformers makes a module name of it
        staging.mkdir()
        yield staging
        refuse_existing(path)
        staging.rename(target)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    with WriterLock(path / _LOCK):
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
