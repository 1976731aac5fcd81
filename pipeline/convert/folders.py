"""Output folders that appear whole or not at all, and never replace anything."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from looped_common.errors import UserError


def refuse_existing(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path}: already exists, and nothing is overwritten; name a new folder or remove this one")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `path` only if the block succeeds."""
    refuse_existing(path)
    target = path.resolve()
    staging = target.with_name(f"unfinished_{uuid.uuid4().hex}")  # transformers makes a module name of it
    staging.mkdir(parents=True)
    try:
        yield staging
        refuse_existing(path)
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
