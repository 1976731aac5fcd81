"""Reading files as people save them, and writing files that are either whole or absent."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import webencodings

from looped_common.errors import UserError

NFS_DELAY = 65.0  # NFS remembers for up to a minute that a file was missing


def read_text(path: Path) -> str:
    """UTF-8, unless a byte-order mark says UTF-16."""
    is_visible(path)
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        cause = "holds NUL bytes, so it is damaged, not text, or UTF-16 without a byte-order mark"
        raise UserError(f"{path}: {cause}; save the file as UTF-8")
    return text


def read_json(path: Path, format_version: int | None = None) -> dict[str, Any]:
    """A JSON object. With `format_version`, refuse a file that a later release wrote."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected a JSON object")
    if format_version is not None:
        found = content.get("format_version")
        if not isinstance(found, int):
            raise UserError(f"{path}: has no format_version, so Looped did not write it")
        if found > format_version:
            raise UserError(f"{path}: format version {found} is newer than this release reads; upgrade Looped")
    return content


def is_visible(path: Path, wait: float = 0.0) -> bool:
    """Whether a file exists that another node may have just written. Looks for up to `wait` seconds.

    Listing a folder makes NFS ask its server. A name that is listed but cannot be opened yet is always waited for.
    """
    began = time.monotonic()
    while not os.path.lexists(path):
        is_listed = False
        with suppress(OSError):
            is_listed = is_visible(path.parent) and path.name in os.listdir(path.parent)  # noqa: PTH208
        if time.monotonic() - began >= (max(wait, NFS_DELAY) if is_listed else wait):
            return os.path.lexists(path)
        time.sleep(0.1)
    return True


def sync_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        sync_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, private: bool = False) -> None:
    """Only its owner can read a `private` file, at any moment."""
    with atomic_file(path) as temporary:
        temporary.touch(0o600 if private else 0o666)
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any, private: bool = False) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n", private)


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_json(content: Any) -> str:
    """A hash of JSON-like data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
