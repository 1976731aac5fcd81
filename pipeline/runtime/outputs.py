"""Finding out before the work, not after it, that its results have nowhere to go."""

import tempfile
from pathlib import Path

from looped_common.errors import UserError


def make_output_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(f"{path}: cannot be written to ({error.strerror}); choose another --out") from error
