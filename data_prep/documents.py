"""Files cut into pieces, and pieces read as batches of documents in Arrow."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.inputs import find_files, format_of
from data_prep.recipe import Reading
from data_prep.rows import as_document, choose_columns
from data_prep.text_files import compression_of, line_starts, read_text_file, too_long
from looped_common.errors import UserError
from looped_common.settings import validate

_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 4096
_TABLE_ROWS = 1024
_TYPICAL_COMPRESSION = 3
_TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
    pa.null(),
)


class FilePiece(NamedTuple):
    """Row groups of a Parquet file, batches of an Arrow file, or bytes of another."""

    start: int = 0
    stop: int | None = None
    weight: int = 0  # roughly its bytes of text


class Batch:
    """Documents in Arrow's layout: valid UTF-8 end to end, and the offsets between them. A null one is empty.

    A document that is more than a text, such as a conversation, is held as JSON.
    """

    def __init__(self, content: np.ndarray, offsets: np.ndarray, repaired: Iterable[int] = ()) -> None:
        self.content, self.offsets, self.repaired = content, offsets, list(repaired)
        self.sizes = np.diff(offsets)

    @classmethod
    def from_arrow(cls, texts: pa.StringArray | pa.LargeStringArray) -> "Batch":
        """Wrap an Arrow array without copying its text."""
        _, offset_buffer, content = texts.buffers()
        width = np.int64 if pa.types.is_large_string(texts.type) else np.int32
        offsets = np.frombuffer(offset_buffer, width, texts.offset + len(texts) + 1)[texts.offset :].astype(np.int64)
        return cls(np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])

    @classmethod
    def of(cls, texts: Iterable[str | None]) -> "Batch":
        """Lone surrogates become U+FFFD."""
        encoded, repaired = [], []
        for row, text in enumerate(text or "" for text in texts):
            try:
                encoded.append(text.encode())
            except UnicodeEncodeError:
                encoded.append(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode())
                repaired.append(row)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]), repaired)

    def __len__(self) -> int:
        return len(self.sizes)

    def text(self, row: int) -> str:
        return str(self.content[self.offsets[row] : self.offsets[row + 1]].data, "utf-8")

    def views(self) -> list[memoryview]:
        content = self.content.data
        return [content[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def rows_to_sample(self) -> list[int]:
        """The rows that have text, from an arbitrary start that is the same in every run."""
        return np.roll(np.flatnonzero(self.sizes), len(self.content)).tolist()


def read_texts(
    inputs: Iterable[str | Path] | str | Path, text_column: str = "text", encoding: str | None = None
) -> Iterator[str]:
    """The documents in local files, folders and globs, as `prepare` sees them: repaired, and without empty ones."""
    reading = validate(Reading, {"text_column": text_column, "encoding": encoding}, "the text")
    for name in find_files([inputs] if isinstance(inputs, str | Path) else inputs):
        for batch in read_piece(Path(name), FilePiece(), reading):
            yield from filter(None, map(batch.text, range(len(batch))))


def cut_into_pieces(path: Path, reading: Reading, piece_bytes: int) -> list[FilePiece]:
    if format_of(path) == "parquet":
        with _opening(path), _parquet_file(path) as file:
            weights = _row_group_weights(file, _table_columns(file.schema_arrow, reading, path))
    elif format_of(path) == "arrow":
        with _opening(path):
            weights = [batch.nbytes for batch in _arrow_batches(path, reading)]
    else:
        starts, scale = line_starts(path, reading, piece_bytes), _TYPICAL_COMPRESSION if compression_of(path) else 1
        return [FilePiece(a, b, scale * (b - a)) for a, b in itertools.pairwise([*starts, path.stat().st_size])]
    pieces, start, weight = [], 0, 0
    for stop, more in enumerate(weights, 1):
        weight += more
        if weight >= piece_bytes or stop == len(weights):
            pieces.append(FilePiece(start, stop, weight))
            start, weight = stop, 0
    return pieces


def read_piece(path: Path, piece: FilePiece, reading: Reading) -> Iterator[Batch]:
    if format_of(path) in ("parquet", "arrow"):
        with _opening(path):
            for row, table in (_read_parquet if format_of(path) == "parquet" else _read_arrow)(path, piece, reading):
                is_text = reading.kind == "text"
                batch = _checked(table.column(0), path, row) if is_text else _by_rows(table, reading, path, row)
                if batch.sizes.max(initial=0) > reading.max_document_bytes:
                    raise UserError(f"{path}, row {row + batch.sizes.argmax()}: {too_long(reading)}")
                yield batch
        return
    texts, size = [], 0
    for text in read_text_file(path, reading, piece.start, piece.stop):
        texts.append(text)
        size += len(text or "")
        if size >= _BATCH_BYTES or len(texts) == _BATCH_ROWS:
            yield Batch.of(texts)
            texts, size = [], 0
    if texts:
        yield Batch.of(texts)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        kind, detail = str(format_of(path)).title(), " ".join(str(error).split())
        raise UserError(f"{path}: cannot be read as {kind} ({detail}); is it damaged or cut short?") from error


def _table_columns(schema: pa.Schema, reading: Reading, path: Path) -> list[str]:
    try:
        names = list(choose_columns(schema.names, reading).values())
    except LookupError as error:
        raise UserError(f"{path}: {error}") from error
    kind = schema.field(names[0]).type
    stored = kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)
    if reading.kind == "text" and stored not in _TEXT_TYPES:
        raise UserError(f"{path}: column '{names[0]}' holds {kind}, not text; choose another with text_column=NAME")
    return names


def _parquet_file(path: Path) -> pq.ParquetFile:
    # Buffered, so that a row group of gigabytes is read a page at a time.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def _row_group_weights(file: pq.ParquetFile, columns: list[str]) -> list[int]:
    paths = enumerate(file.reader.column_paths)
    leaves = [leaf for leaf, (column, *_) in paths if column in columns]
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return [sum(group.column(leaf).total_uncompressed_size for leaf in leaves) for group in groups]


def _read_parquet(path: Path, piece: FilePiece, reading: Reading) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Batches of the wanted columns, each with the number of its first row."""
    with _parquet_file(path) as file:
        columns = _table_columns(file.schema_arrow, reading, path)
        lengths = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        row = 1 + sum(lengths[: piece.start])
        for group, weight in list(enumerate(_row_group_weights(file, columns)))[piece.start : piece.stop]:
            # Dictionary encoding hides how large repeated rows are, hence the low ceiling.
            rows = min(max(_BATCH_BYTES * lengths[group] // max(weight, 1), 1), _TABLE_ROWS)
            for table in file.iter_batches(rows, [group], columns, use_threads=False):
                yield row, table if len(columns) == 1 else table.select(columns)
                row += len(table)


def _arrow_batches(path: Path, reading: Reading) -> list[pa.RecordBatch]:
    """The file's batches, memory-mapped instead of read into memory."""
    from datasets import Dataset

    source = pa.memory_map(str(path))
    is_stream = source.read(6) != b"ARROW1"  # `datasets` writes Arrow's stream format; others write its file format
    table = Dataset.from_file(str(path)).data.table if is_stream else pa.ipc.open_file(source).read_all()
    return table.select(_table_columns(table.schema, reading, path)).to_batches(_TABLE_ROWS)


def _read_arrow(path: Path, piece: FilePiece, reading: Reading) -> Iterator[tuple[int, pa.RecordBatch]]:
    batches = _arrow_batches(path, reading)
    rows = itertools.accumulate(map(len, batches), initial=1)
    return itertools.islice(zip(rows, batches, strict=False), piece.start, piece.stop)


def _by_rows(table: pa.RecordBatch, reading: Reading, path: Path, first_row: int) -> Batch:
    documents: list[str | None] = []
    columns = {name: table[own] for name, own in choose_columns(table.schema.names, reading).items()}
    try:
        for row in range(len(table)):
            cells = {name: _as_written(column[row].as_py(), column.type) for name, column in columns.items()}
            documents.append(as_document(cells, reading))
    except ValueError as error:
        raise UserError(f"{path}, row {first_row + len(documents)}: {error}") from error
    return Batch.of(documents)


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Undo what Arrow does to nested values: it keeps JSON as text, and gives each object its column's every key."""
    if value is None or not (isinstance(kind, pa.JsonType) or pa.types.is_nested(kind)):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        items = ((field.name, _as_written(value[field.name], field.type)) for field in kind)
        return {key: item for key, item in items if item is not None}
    if pa.types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    inner = getattr(kind, "value_type", pa.null())
    return value if pa.types.is_primitive(inner) else [_as_written(item, inner) for item in value]


def _checked(column: pa.Array, path: Path, first_row: int) -> Batch:
    """Validate a column's UTF-8, which Parquet's readers do not check."""
    try:
        texts = column if column.type in (pa.string(), pa.large_string()) else column.cast(pa.large_string())
        texts.validate(full=True)
        return Batch.from_arrow(texts)
    except pa.ArrowInvalid:
        texts = []
        for row, content in enumerate(column.cast(pa.large_binary()).to_pylist(), first_row):
            try:
                texts.append(content and content.decode(errors="surrogatepass"))
            except UnicodeDecodeError as error:
                raise UserError(f"{path}, row {row}: not UTF-8 text; mend or remove that row") from error
        return Batch.of(texts)
