"""Documents from JSON, CSV and plain text, compressed or not."""

import codecs
import csv
import io
import itertools
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import webencodings

from data_prep.inputs import format_of
from data_prep.recipe import Reading
from data_prep.rows import as_document, choose_columns
from looped_common.errors import UserError
from looped_common.progress import note, warn

_CHUNK = 1 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is harmless
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
_TITLE_LINES = 20
_COMPRESSIONS = {  # by their first bytes, as a browser may unpack a download and keep its name
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "xz": rb"\xfd7zXZ",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_ZSTD_OPTIONS = {100: 31}  # ZSTD_d_windowLogMax, for dumps made by `zstd --long=31`

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, Any]]


class BadLineError(Exception):
    """A problem on a line, counted from the start of the stream. `read_text_file` adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def too_long(reading: Reading) -> str:
    limit = f"the limit of {reading.max_document_bytes:,} bytes"
    return f"the document is over {limit}; split it, or raise max_document_bytes"


def compression_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(10)
    return next((name for name, mark in _COMPRESSIONS.items() if re.match(mark, head)), None)


def line_starts(path: Path, reading: Reading, spacing: int) -> list[int]:
    """Offsets about `spacing` apart at which a file can be cut. Only JSON Lines in plain UTF-8 can be."""
    starts, size = [0], path.stat().st_size
    if size <= spacing or format_of(path) != "json" or compression_of(path):
        return starts
    with path.open("rb") as file:
        head = file.read(4096)
        if _encoding(head, path, reading) != "utf-8" or not _is_json_lines(head.decode(errors="replace")):
            return starts
        while file.seek(starts[-1] + spacing) < size:
            while (rest := file.readline(_CHUNK)) and not rest.endswith(b"\n"):
                pass
            if file.tell() >= size:
                break
            starts.append(file.tell())
    return starts


def read_text_file(path: Path, reading: Reading, start: int, stop: int | None) -> Iterator[str | None]:
    """The documents between two offsets from `line_starts`. They may hold lone surrogates."""
    try:
        with _open(path, reading, start, stop) as (stream, head):
            if format_of(path) == "text":
                if reading.kind != "text":
                    raise UserError(f"{path}: plain text has no columns for {next(iter(reading.columns))} to name")
                documents = _plain_documents(_lines(stream, reading), reading)
            elif format_of(path) == "csv":
                documents = _documents(_table_rows(_lines(stream, reading), reading, path), reading)
            elif start or _is_json_lines(head):
                documents = _documents(_json_lines(_lines(stream, reading)), reading)
            else:
                documents = _documents(_json_values(_line_chunks(stream, reading, _CHUNK), head, reading), reading)
            for line, text in documents:
                # A character takes at most four bytes, so nearly every document is known to fit without encoding it.
                may_be_long = text is not None and 4 * len(text) > reading.max_document_bytes
                if text and may_be_long and len(text.encode(errors="surrogatepass")) > reading.max_document_bytes:
                    raise BadLineError(line, too_long(reading))
                yield text
    except BadLineError as error:
        raise UserError(f"{path}, line {_lines_before(path, start) + error.line}: {error.problem}") from error
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: cannot be read ({error}); is it damaged or cut short?") from error


@contextmanager
def _open(path: Path, reading: Reading, start: int, stop: int | None) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """The text and its first characters. Only LF, CRLF and CR end a line."""
    compression = compression_of(path)
    with pa.OSFile(str(path)) as file:
        size = (file.size() if stop is None else stop) - start
        raw = _Unpacked(file, compression, path) if compression else file.get_stream(start, size)
        buffered = io.BufferedReader(raw, 1 << 16)
        head = buffered.peek(4096)[:4096]
        encoding = "utf-8" if start else _encoding(head, path, reading)
        yield io.TextIOWrapper(buffered, encoding, errors="surrogatepass"), head.decode(encoding, errors="replace")


def _encoding(head: bytes, path: Path, reading: Reading) -> str:
    """The encoding of the byte-order mark, or else the recipe's. JSON's is detected from its first bytes."""
    if format_of(path) == "json" and not reading.encoding:
        return json.detect_encoding(head).removesuffix("-sig")
    codec = codecs.lookup(reading.encoding or "utf-8")
    return webencodings.iter_decode([head], webencodings.Encoding(codec.name, codec))[1].codec_info.name


class _Unpacked(io.RawIOBase):
    def __init__(self, file: IO[bytes], compression: str, path: Path) -> None:
        from fsspec.compression import compr

        options: dict[str, Any] = {"options": _ZSTD_OPTIONS} if compression == "zstd" else {}
        if compression == "zip":
            names = [name for name in zipfile.ZipFile(file).namelist() if not re.search("^__MACOSX/|/$", name)]
            if len(names) != 1:
                raise UserError(f"{path}: is an archive of {len(names)} files; unpack it, and give the folder")
            options["filename"] = names[0]
        self._stream = compr[compression](file, mode="rb", **options)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except Exception as error:  # every codec has errors of its own
            raise OSError(str(error)) from error


def _lines_before(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        return sum(file.read(min(_CHUNK, offset - done)).count(b"\n") for done in range(0, offset, _CHUNK))


def _line_chunks(stream: io.TextIOWrapper, reading: Reading, limit: int) -> Lines:
    """Numbered lines. A long line comes in chunks of `limit` characters."""
    number, is_first = 1, True
    try:
        while line := stream.readline(limit):
            if "\0" in line and not reading.encoding:
                cause = "holds NUL bytes, so it is damaged, not text, or UTF-16 without a byte-order mark"
                raise BadLineError(number, f"{cause}; set encoding=utf-16-le, or encoding=utf-8 to keep them")
            yield number, line.removeprefix("\ufeff") if is_first else line
            number, is_first = number + line.endswith("\n"), False
    except UnicodeError as error:
        number += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        advice = "name its encoding, such as encoding=windows-1252, or save it as UTF-8"
        raise BadLineError(number, f"not {stream.encoding.upper()} text; {advice}") from error


def _lines(stream: io.TextIOWrapper, reading: Reading) -> Lines:
    for number, line in _line_chunks(stream, reading, reading.max_document_bytes + 2):  # with a BOM and a newline
        if len(line) > reading.max_document_bytes and not line.endswith("\n"):
            raise BadLineError(number, too_long(reading))
        yield number, line


def _plain_documents(lines: Lines, reading: Reading) -> Iterator[tuple[int, str | None]]:
    document, first = io.StringIO(), 1
    for number, line in lines:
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


def _documents(records: Records, reading: Reading) -> Iterator[tuple[int, str | None]]:
    wanted, is_text = list(reading.columns.values()), reading.kind == "text"
    for line, record in records:
        if not isinstance(record, dict):
            raise BadLineError(line, f'expected a JSON object such as {{"{wanted[0]}": "..."}}')
        try:
            if not (is_text and wanted[0] in record):
                record = {name: record[own] for name, own in choose_columns(record, reading).items()}
            text = as_document(record, reading)
        except (LookupError, ValueError) as error:
            raise BadLineError(line, str(error)) from error
        yield line, text


def _is_json_lines(head: str) -> bool:
    """Whether the text is JSON Lines: not an array, and not objects indented over several lines."""
    return not re.match(r"[\s\ufeff]*(\[|\{[ \t]*[\r\n])", head)


def _json_lines(lines: Lines) -> Records:
    for number, line in lines:
        # Files joined with `cat` keep their byte-order marks.
        if first := _NOT_SPACE.search(line):
            try:
                yield number, _DECODER.decode(line[first.start() :])
            except (ValueError, RecursionError) as error:
                raise _invalid_json(number, getattr(error, "msg", "nested too deeply, or a number too long")) from error


def _json_values(chunks: Lines, head: str, reading: Reading) -> Records:
    """The items of an array, or objects laid end to end, without holding the whole file."""
    import ijson

    values, number, unfinished = ijson.sendable_list(), 1, 0
    prefix = "item" if re.match(r"[\s\ufeff]*\[", head) else ""
    # The C backend silently turns a lone surrogate into a question mark.
    parser = ijson.get_backend("python").items_coro(values, prefix, multiple_values=True, use_float=True)
    try:
        for number, chunk in chunks:
            parser.send(chunk.encode())
            unfinished = 0 if values else unfinished + len(chunk)
            if unfinished > reading.max_document_bytes:
                raise BadLineError(number, too_long(reading))
            yield from ((number, value) for value in values)
            values.clear()
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise _invalid_json(number, str(error)[:80]) from error


def _invalid_json(line: int, detail: str) -> BadLineError:
    return BadLineError(line, f"not valid JSON ({detail.removesuffix(' starting at')}); mend or remove that record")


def _table_rows(lines: Lines, reading: Reading, path: Path) -> Records:
    """A CSV file's rows. `datasets`' reader takes "NA" and "007" for numbers, names no line and streams with torch."""
    csv.field_size_limit(max(csv.field_size_limit(), reading.max_document_bytes))
    top = [line for _, line in itertools.islice(lines, _TITLE_LINES)]
    if not any(map(str.strip, top)):
        return
    title_lines, separator = _find_header(top, reading)
    if title_lines:
        note(f"{path}: the header is on line {title_lines + 1}; passing over what is above it")
    is_tsv = separator == "\t" or (separator == "\0" and ".tsv" in path.name.lower())
    is_quoted = reading.quoting == "csv" if reading.quoting else not is_tsv or _is_quoted(path, reading, title_lines)
    rest = itertools.chain(top[title_lines:], (line for _, line in lines))
    rows = csv.reader(
        rest, delimiter=separator, strict=True, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    )
    number = title_lines + 1
    advice = 'put a cell in "quotes" if it holds a separator, a line break or a (doubled) quote'
    advice += ", or set quoting=none if quotation marks are text" if is_tsv and is_quoted else ""
    try:
        header = next(rows)
        chosen = choose_columns(header, reading)
        needed = 1 + max(header.index(chosen[name]) for name in reading.columns.values())
        number = title_lines + rows.line_num + 1
        for row in rows:
            if any(map(str.strip, row)) and row != header:  # files joined with `cat` repeat the header
                if len(row) < needed or any(row[len(header) :]):
                    raise BadLineError(number, f"has {len(row)} cell(s) and the header {len(header)}; {advice}")
                yield number, dict(zip(header, row, strict=False))
            number = title_lines + rows.line_num + 1
    except csv.Error as error:
        raise BadLineError(number, f"not valid CSV ({error}); {advice}") from error


def _is_quoted(path: Path, reading: Reading, title_lines: int) -> bool:
    """Whether a TSV file quotes its cells, as pandas does, or has a row a line with quotation marks as text."""
    with _open(path, reading, 0, None) as (stream, _):
        lines, copies = itertools.tee(line for _, line in itertools.islice(_lines(stream, reading), title_lines, None))
        header, rows, doubt = next(lines), csv.reader(lines, delimiter="\t", strict=True), None
        if next(copies).startswith('"'):
            return True
        done, tabs = 0, header.count("\t")
        with suppress(csv.Error):  # no writer of quoted cells would have made it
            for row in rows:
                own, done = list(itertools.islice(copies, rows.line_num - done)), rows.line_num
                if len(own) == 1 and '"' not in own[0]:
                    continue
                if len(row) != tabs + 1:
                    return False
                has_doubled_quote = any(
                    '"' in cell and cell.replace('"', '""').join('""') in "".join(own) for cell in row
                )
                if has_doubled_quote or any(line.count("\t") != tabs or not line.strip() for line in own):
                    return True
                # These may have been quoted for a line break or, by Excel, for a comma.
                if (len(own) > 1 and not tabs) or any("," in cell and f'"{cell}"' in own[0] for cell in row):
                    doubt = doubt or title_lines + 2 + done - len(own)
            if doubt:
                warn(f"{path}, line {doubt}: its quotation mark is read as text; if it opens a cell, set quoting=csv")
    return False


def _find_header(top: list[str], reading: Reading) -> tuple[int, str]:
    """The index of the first line that names the wanted columns, and its separator."""
    problems = []
    for index, line in enumerate(top):
        # A table of one column has no separator, and its cells may hold any. NUL stands for "no separator".
        readings = {separator: next(csv.reader([line], delimiter=separator)) for separator in "\0,;\t|"}
        for separator, cells in sorted(readings.items(), key=lambda each: -len(each[1])):
            try:
                choose_columns(cells, reading)
                return index, separator
            except LookupError as error:
                problems += [BadLineError(index + 1, str(error))] if line.strip() else []
    raise problems[0]
