"""Documents from JSON Lines, JSON arrays and plain text, however they are encoded or compressed."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_prep.recipe import Reading
from looped_common.errors import UserError
from looped_common.files import detect_encoding

_CHUNK = 1 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is harmless
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")


class BadLineError(Exception):
    """A problem on a line, counted from the start of the stream. `read_text_file` adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def too_long(reading: Reading) -> str:
    limit = f"the limit of {reading.max_document_bytes:,} bytes"
    return f"the document is over {limit}; split it, or raise max_document_bytes"


def choose_column(columns: Iterable[str], wanted: str) -> str:
    """`wanted`, or the one column that differs from it only in case or spacing. Raises LookupError."""
    names = list(columns)
    near = [name for name in names if name.strip().lower() == wanted.strip().lower()]
    if wanted in names or len(near) == 1:
        return wanted if wanted in names else near[0]
    found = ", ".join(map(repr, names[:30])) or "none"
    raise LookupError(f"no column '{wanted}' (columns found: {found}); choose one with text_column=NAME")


def compression_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(4)
    is_zstd = head == b"\x28\xb5\x2f\xfd" or head[1:] == b"\x2a\x4d\x18"  # pzstd starts with a skippable frame
    return "gzip" if head.startswith(b"\x1f\x8b") else "zstd" if is_zstd else None


def line_starts(path: Path, spacing: int) -> list[int]:
    """Offsets about `spacing` apart at which JSON Lines can be cut. Only plain UTF-8 can be."""
    starts, size = [0], path.stat().st_size
    if size <= spacing or compression_of(path):
        return starts
    with path.open("rb") as file:
        head = file.read(4096)
        if detect_encoding(head) != "utf-8-sig" or not _is_json_lines(head.decode(errors="replace")):
            return starts
        while file.seek(starts[-1] + spacing) < size:
            while (rest := file.readline(_CHUNK)) and not rest.endswith(b"\n"):
                pass
            if file.tell() >= size:
                break
            starts.append(file.tell())
    return starts


def read_text_file(path: Path, is_json: bool, reading: Reading, start: int, stop: int | None) -> Iterator[str | None]:
    """The documents between two offsets from `line_starts`. They may hold lone surrogates."""
    try:
        with _open(path, start, stop) as (stream, head):
            if not is_json:
                documents = _plain_documents(stream, reading)
            elif start or _is_json_lines(head):
                documents = _texts(_json_lines(stream, reading), reading)
            else:
                documents = _texts(_JsonStream(stream, reading).values(), reading)
            for line, text in documents:
                # A character takes at most four bytes, which spares nearly every document the encoding.
                may_be_long = text is not None and 4 * len(text) > reading.max_document_bytes
                if text and may_be_long and len(text.encode(errors="surrogatepass")) > reading.max_document_bytes:
                    raise BadLineError(line, too_long(reading))
                yield text
    except BadLineError as error:
        raise UserError(f"{path}, line {_lines_before(path, start) + error.line}: {error.problem}") from error
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path}: cannot be read ({error}); is it damaged or cut short?") from error


@contextmanager
def _open(path: Path, start: int, stop: int | None) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """The text and its first characters. Only LF, CRLF and CR end a line."""
    compression = compression_of(path)
    with pa.OSFile(str(path)) as file:
        raw = file.get_stream(start, (file.size() if stop is None else stop) - start)
        buffered = io.BufferedReader(pa.CompressedInputStream(raw, compression) if compression else raw, 1 << 16)
        head = buffered.peek(4096)[:4096]
        encoding = "utf-8" if start else detect_encoding(head)
        yield io.TextIOWrapper(buffered, encoding, errors="surrogatepass"), head.decode(encoding, errors="replace")


def _lines_before(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        return sum(file.read(min(_CHUNK, offset - done)).count(b"\n") for done in range(0, offset, _CHUNK))


def _is_json_lines(head: str) -> bool:
    """Not an array, and not objects indented over several lines."""
    return not re.match(r"[\s\ufeff]*(\[|\{[ \t]*[\r\n])", head)


def _undecodable(error: UnicodeDecodeError, line: int) -> BadLineError:
    return BadLineError(line + error.object.count(b"\n", 0, error.start), "not UTF-8 text; save the file as UTF-8")


def _lines(stream: io.TextIOWrapper, reading: Reading) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        while line := stream.readline(reading.max_document_bytes + 1):
            if len(line) > reading.max_document_bytes and not line.endswith("\n"):
                raise BadLineError(number, too_long(reading))
            yield number, line
            number += 1
    except UnicodeDecodeError as error:
        raise _undecodable(error, number) from error


def _plain_documents(stream: io.TextIOWrapper, reading: Reading) -> Iterator[tuple[int, str | None]]:
    document, first = io.StringIO(), 1
    for number, line in _lines(stream, reading):
        if reading.text_unit == "file" or line.strip():
            document.write(line)
        if document.tell() > reading.max_document_bytes + 2:
            raise BadLineError(first, f"{too_long(reading)}, or set text_unit to paragraph or line")
        if reading.text_unit == "line" or (reading.text_unit == "paragraph" and not line.strip()):
            if document.tell():
                yield first, document.getvalue().strip("\n")
            document, first = io.StringIO(), number + 1
    if document.tell() or reading.text_unit == "file":
        yield first, document.getvalue().strip("\n")


def _json_lines(stream: io.TextIOWrapper, reading: Reading) -> Iterator[tuple[int, Any]]:
    for number, line in _lines(stream, reading):
        # Files joined with `cat` keep their byte-order marks.
        if first := _NOT_SPACE.search(line):
            try:
                yield number, _DECODER.decode(line[first.start() :])
            except (ValueError, RecursionError) as error:
                raise _invalid_json(number, getattr(error, "msg", "nested too deeply, or a number too long")) from error


def _invalid_json(line: int, detail: str) -> BadLineError:
    return BadLineError(line, f"not valid JSON ({detail.removesuffix(' starting at')}); mend or remove that record")


def _texts(records: Iterator[tuple[int, Any]], reading: Reading) -> Iterator[tuple[int, str | None]]:
    column = reading.text_column
    for line, record in records:
        if not isinstance(record, dict):
            raise BadLineError(line, f'expected a JSON object such as {{"{column}": "..."}}')
        try:
            text = record[column if column in record else choose_column(record, column)]
        except LookupError as error:
            raise BadLineError(line, str(error)) from error
        if not isinstance(text, str | None):
            raise BadLineError(line, f"'{column}' holds {json.dumps(text)[:40]}, which is not a string")
        yield line, text


class _JsonStream:
    """The items of a JSON array, or JSON values laid end to end, read without holding the whole file."""

    def __init__(self, stream: io.TextIOWrapper, reading: Reading) -> None:
        self._stream, self._reading = stream, reading
        self._text, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise _invalid_json(self._line, "expected ',' or ']'")

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut_off and len(self._text) - self._at > self._reading.max_document_bytes:
                    raise BadLineError(self._line, too_long(self._reading)) from error
                if not is_cut_off or not self._read_more():
                    raise _invalid_json(self._line_of(error.pos), error.msg) from error
            except (ValueError, RecursionError) as error:
                raise _invalid_json(self._line, "nested too deeply, or a number too long") from error
            else:
                line = self._line
                self._move_to(end)
                return line, value

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _peek(self) -> str:
        """Skip spaces and give the next character, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _read_more(self) -> bool:
        try:
            more = self._stream.read(max(_CHUNK, len(self._text) - self._at))
        except UnicodeDecodeError as error:
            raise _undecodable(error, self._line_of(len(self._text))) from error
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _line_of(self, position: int) -> int:
        return self._line + self._text.count("\n", self._at, position)

    def _move_to(self, position: int) -> None:
        self._line, self._at = self._line_of(position), position
