"""Which files a recipe means, and the order to read them in."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from data_prep.manifest import MANIFEST, SPLITS, TOKENIZER, WORK, SourceFile
from looped_common.errors import UserError
from looped_common.files import sha256_file, sha256_json
from looped_common.progress import warn

Format = Literal["parquet", "json", "text"]
_FORMATS: dict[str, Format] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$", re.IGNORECASE)
_READABLE = "Parquet, JSONL, JSON or text (.parquet, .jsonl, .json, .txt, .md; all but Parquet may end in .gz or .zst)"


def format_of(name: str | Path) -> Format | None:
    return _FORMATS.get(Path(_COMPRESSED.sub("", Path(name).name.lower())).suffix)


def is_paperwork(name: str | Path) -> bool:
    return Path(name).stem.upper() in ("README", "LICENSE", "LICENCE")


def find_files(patterns: Iterable[str | Path], out: Path | None = None) -> list[str]:
    """Absolute paths for files, folders and globs: in the order given, and by name within each."""
    ours = [str(out.absolute() / name) for name in (MANIFEST, TOKENIZER, WORK, *SPLITS)] if out else []
    found: list[str] = []
    for pattern in patterns:
        names = [name for name in _expand(Path(pattern).expanduser()) if not _is_within(name, ours)]
        if not names:
            raise UserError(f"{pattern}: matches no file of {_READABLE}")
        found += names
    unique = list(dict.fromkeys(found))
    if len(unique) < len(found):
        warn(f"{len(found) - len(unique)} input file(s) are named more than once, and are read once")
    return unique


def _expand(path: Path) -> list[str]:
    if path.is_file():
        if not format_of(path):
            raise UserError(f"{path}: not a format that can be read; give {_READABLE}")
        return [os.path.abspath(path)]  # noqa: PTH100 (links keep their own names and extensions)
    if not path.exists() and not glob.has_magic(path.name if path.parent.is_dir() else str(path)):
        raise UserError(f"{path}: no such file or folder")
    names: list[str] = []
    skipped: list[str] = []
    for match in _matches(path):
        if Path(match).is_dir():
            continue
        is_data = format_of(match) and (is_paperwork(path) or not is_paperwork(match))
        (names if is_data else skipped).append(os.path.abspath(match))  # noqa: PTH100
    if names and skipped:
        warn(f"{path}: passing over {len(skipped)} file(s) that are not data, such as {Path(min(skipped)).name}")
    return sorted(set(names))


def _matches(path: Path) -> list[str]:
    """`glob.glob`, except that a folder which exists is taken literally, and `*.jsonl` also finds A.JSONL."""
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**/*" if root == path else str(path.relative_to(root))
    pattern = re.sub(r"(\.\w+)+$", lambda extension: _either_case(extension[0]), pattern)

    def find(part: str) -> list[Path]:
        return [root / match for match in glob.glob(part, root_dir=root, recursive=True)]  # noqa: PTH207

    # glob passes over a folder that it may not list, without a word.
    for folder in (folder for parent in Path(pattern).parents for folder in find(f"{parent}/")):
        if not os.access(folder, os.R_OK | os.X_OK):
            raise UserError(f"{folder}: may not be read; get access to it, or name inputs that leave it out")
    return list(map(str, find(pattern)))


def _either_case(text: str) -> str:
    return "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in text)


def _is_within(name: str, places: list[str]) -> bool:
    return any(name == place or name.startswith(place + os.sep) for place in places)


def seeded_order(names: list[str], seed: int) -> list[str]:
    """A shuffle in which every prefix draws on the folders (crawls) in proportion to their number of files.

    It is built on hashes of relative names, so it depends on no random generator and not on where the files lie.
    """
    root = os.path.commonpath([Path(name).parent for name in names])
    folders = defaultdict(list)
    for name in names:
        folders[str(Path(name).parent.relative_to(root))].append(name)

    def draw(*key: str) -> float:
        return int(sha256_json([seed, *key])[:13], 16) / 16**13

    places = {}
    for folder, members in folders.items():
        offset = draw(folder)
        for rank, (_, name) in enumerate(sorted((draw(folder, Path(name).name), name) for name in members)):
            places[name] = (rank + offset) / len(members)
    return sorted(names, key=places.__getitem__)


def describe_file(name: str) -> SourceFile:
    path = Path(name)
    try:
        status = path.stat()
        return SourceFile(name=name, bytes=status.st_size, sha256=sha256_file(path), modified_ns=status.st_mtime_ns)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror})") from error


def warn_of_odd_files(files: list[SourceFile]) -> None:
    """A failed export leaves an empty file. A copy, a link or an unpacked archive would be trained on twice."""
    if empty := [file.name for file in files if not file.bytes]:
        warn(f"{len(empty)} input file(s) are empty, such as {empty[0]}")
    first: dict[str, str] = {}
    copies = {}
    for file in files:
        for mark in (_COMPRESSED.sub("", file.name), file.sha256):
            if mark and file.bytes and first.setdefault(mark, file.name) != file.name:
                copies[file.name] = first[mark]
    if copies:
        copy, original = min(copies.items())
        warn(f"{len(copies)} input file(s) seem to repeat another, as {copy} does {original}; all are read")


def is_untouched(file: SourceFile) -> bool:
    try:
        status = Path(file.name).stat()
    except FileNotFoundError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.bytes, file.modified_ns)


def refuse_changed(files: Iterable[SourceFile]) -> None:
    if changed := [file.name for file in files if not is_untouched(file)]:
        raise UserError(f"{changed[0]}: changed while it was being read; run the command again once it is whole")


def has_same_content(name: str, file: SourceFile) -> bool:
    """Reads the file only if it was moved or touched."""
    if name == file.name and is_untouched(file):
        return True
    return Path(name).stat().st_size == file.bytes and sha256_file(Path(name)) == file.sha256
