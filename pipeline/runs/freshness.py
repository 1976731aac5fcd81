"""Whether a stored result was made from what is there now."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from looped_common.errors import UserError
from looped_common.files import read_json, sha256_file
from looped_common.lock import WriterLock

LOCK = ".lock"  # in a result's folder: two writers would leave one's record vouching for the other's files
_LAUNCH_LOCK = ".launch.lock"


def identify_weights(path: Path, earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A record's `weights_sha256` and `weights_stamp`. An `earlier` record saves hashing a file that is untouched."""
    stamp = _stamp(path)
    known = earlier.get("weights_sha256") if earlier and earlier.get("weights_stamp") == stamp else None
    return {"weights_sha256": known or _sha256(path, *stamp), "weights_stamp": stamp}


def is_of_weights(record: Mapping[str, Any], weights: Path, run_id: str | None = None) -> bool:
    """Whether a result was made from `weights`. If they were deleted to save space, whether from the run `run_id`."""
    if weights.is_file():
        return record.get("weights_sha256") == identify_weights(weights, record)["weights_sha256"]
    return run_id is not None and record["lineage"].get("run_id") == run_id


def has_rounded_logits(record: Mapping[str, Any]) -> bool:
    """Before 0.3.0, bf16 also rounded the logits, which tied and changed answers. Later records say `logits: fp32`."""
    return record.get("precision") == "bf16" and "logits" not in record


def finished_record(path: Path, format_version: int) -> dict[str, Any] | None:
    """A result's record, if it can be read and every file that it lists is beside it."""
    try:
        record = read_json(path, format_version)
    except UserError:
        return None
    return record if all((path.parent / name).is_file() for name in record.get("files", [])) else None


def check_unchanged(path: Path, record: Mapping[str, Any]) -> None:
    """Call it after loading the weights, so that `record` cannot name other ones than those in memory."""
    if _stamp(path) != record["weights_stamp"]:
        raise UserError(f"{path}: changed while it was being read; run this again")


@cache
def _sha256(path: Path, *_stamp: int) -> str:
    """Once for each state of the file. A copied run's records have other stamps, and `looped ui` asks every 30 s."""
    return sha256_file(path)


def _stamp(path: Path) -> list[int]:
    """Any write changes it, even one that puts the old modification time back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def make_output_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(f"{path}: cannot be written to ({error.strerror}); choose another --out") from error


def claim(path: Path, held: ExitStack, subfolder: str = "") -> None:
    """Make a result's folder, and be its only writer until `held` closes."""
    make_output_folder(path)
    held.enter_context(WriterLock(path / LOCK))
    (path / subfolder).mkdir(exist_ok=True)


@contextmanager
def launching(path: Path) -> Iterator[None]:
    """Around starting the ranks that write to `path`. They take seconds to reach its lock, so this has its own."""
    make_output_folder(path)
    with WriterLock(path / _LAUNCH_LOCK):
        with WriterLock(path / LOCK):
            pass
        yield
