"""Reading files as people save them, and writing files that are either whole or absent."""

import codecs
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from looped_common.errors import UserError


def detect_encoding(head: bytes) -> str:
    """The codec for a text file that starts with `head`. It drops a byte-order mark."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    # Russian or Greek in UTF-16 is valid UTF-8 too. The zero bytes of its spaces give it away.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 50, 10 * min(even, odd), 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(detect_encoding(raw[:4096]))
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error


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


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_json(content: Any) -> str:
    """A hash of JSON-like data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
