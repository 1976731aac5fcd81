"""Identifying a file by its content, without hashing it again while it is unchanged."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from looped_common.errors import UserError
from looped_common.files import sha256_file

# As in `pipeline.model.folder`, which cannot be imported without torch.
CONFIG, WEIGHTS, TOKENIZER, CHECKS = "config.json", "model.safetensors", "tokenizer.json", "checks.json"


def content_hash(path: Path) -> str:
    return _hash_once(path, *stamp_of(path))


def identify_weights(path: Path, earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A record's `weights_sha256` and `weights_stamp`. An `earlier` record saves hashing a file that is untouched."""
    stamp = stamp_of(path)
    known = earlier.get("weights_sha256") if earlier and earlier.get("weights_stamp") == stamp else None
    return {"weights_sha256": known or _hash_once(path, *stamp), "weights_stamp": stamp}


def check_unchanged(path: Path, record: Mapping[str, Any]) -> None:
    """Call it after loading the weights, so that `record` cannot name other weights than those in memory."""
    if stamp_of(path) != record["weights_stamp"]:
        raise UserError(f"{path}: changed while it was being read; run this again")


@cache
def _hash_once(path: Path, *_stamp: int) -> str:
    return sha256_file(path)


def stamp_of(path: Path) -> list[int]:
    """Any write changes the stamp, even a write that puts the old modification time back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
