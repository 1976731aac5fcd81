"""Reading what earlier releases began or made, so that their folders still belong to their recipes."""

import re
from collections.abc import Iterable
from pathlib import Path

from data_prep.inputs import is_untouched, list_files
from data_prep.manifest import MANIFEST, Manifest
from looped_common.files import sha256_json

_READABLE = re.compile(r"(?i).*\.(parquet|pq|jsonl?|ndjson|te?xt|md)(\.(gz|gzip|zstd?))?")
_PAPERWORK = re.compile(r"(?i).*/(readme|licen[cs]e)\.\w+")


def with_every_format(chosen: list[str], patterns: Iterable[str], out: Path) -> list[str]:
    """The files that are `chosen` today, and the others that 0.1.0 took, as it knew no splits and mixed all formats."""
    taken = set(chosen)
    files = list_files(patterns, out)
    return [name for name in files if name in taken or (_READABLE.fullmatch(name) and not _PAPERWORK.fullmatch(name))]


def passed_over_then(names: list[str], manifest: Manifest, folder: Path) -> list[str]:
    """Which of these files were there when the folder was made. Before 0.3.0, only their dates can tell."""
    dates_are_kept = all(map(is_untouched, manifest.source.files))  # a copy may have given every file a new one
    made = (folder / MANIFEST).stat().st_mtime
    return [Path(name).name for name in names if not dates_are_kept or Path(name).stat().st_mtime <= made]


def one_column_downloads(whole: Path, text_column: str) -> Path:
    """Where 0.1.0 kept a data set's files, with holes for every other column."""
    return whole.with_name(f"{whole.name}-{sha256_json(text_column)[:8]}")
