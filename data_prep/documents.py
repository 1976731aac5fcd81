"""Files cut into pieces, and pieces read as batches of documents in Arrow."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.inputs import find_files, format_of
from data_prep.recipe import Reading
from data_prep.text_files import choose_column, compression_of, line_starts, read_text_file, too_long
from looped_common.errors import UserError

_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 4096
_TYPICAL_COMPRESSION = 3


class Piece(NamedTuple):
    """Row groups of a Parquet file, or bytes of another."""

    start: int = 0
    stop: int | None = None
    weight: int = 0  # roughly its bytes of text


class Batch:
    """Documents in Arrow's layout: valid UTF-8 end to end, and the offsets between them. A null one is empty."""

    def __init__(self, content: np.ndarray, offsets: np.ndarray, repaired: Iterable[int] = ()) -> None:
        self.content, self.offsets, self.repaired = content, offsets, list(repaired)
        self.sizes = np.diff(offsets)

    @classmethod
    def from_arrow(cls, texts: pa.StringArray | pa.LargeStringArray) -> "Batch":
        """Without copying the text."""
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
        """Those with text, from an arbitrary start that is the same in every run."""
        return np.roll(np.flatnonzero(self.sizes), len(self.content)).tolist()


def read_texts(inputs: Iterable[str | Path] | str | Path, text_column: str = "text") -> Iterator[str]:
    """The documents in local files, folders and globs, as `prepare` sees them: repaired, and without empty ones."""
    for name in find_files([inputs] if isinstance(inputs, str | Path) else inputs):
        for batch in read_piece(Path(name), Piece(), Reading(text_column=text_column)):
            yield from filter(None, map(batch.text, range(len(batch))))


def cut_into_pieces(path: Path, reading: Reading, piece_bytes: int) -> list[Piece]:
    if format_of(path) != "parquet":
        size = path.stat().st_size
        starts = line_starts(path, piece_bytes) if format_of(path) == "json" else [0]
        scale = _TYPICAL_COMPRESSION if compression_of(path) else 1
        return [Piece(a, b, scale * (b - a)) for a, b in zip(starts, [*starts[1:], size], strict=True)]
    with _open_parquet(path) as file:
        chunks = text_chunks(file.metadata, reading.text_column, path)
    pieces, start, weight = [], 0, 0
    for stop, chunk in enumerate(chunks, 1):
        weight += chunk.total_uncompressed_size
        if weight >= piece_bytes or stop == len(chunks):
            pieces.append(Piece(start, stop, weight))
            start, weight = stop, 0
    return pieces


def read_piece(path: Path, piece: Piece, reading: Reading) -> Iterator[Batch]:
    if format_of(path) == "parquet":
        yield from _read_parquet(path, piece, reading)
        return
    texts, size = [], 0
    for text in read_text_file(path, format_of(path) == "json", reading, piece.start, piece.stop):
        texts.append(text)
        size += len(text or "")
        if size >= _BATCH_BYTES or len(texts) == _BATCH_ROWS:
            yield Batch.of(texts)
            texts, size = [], 0
    if texts:
        yield Batch.of(texts)


def text_chunks(metadata: pq.FileMetaData, wanted: str, origin: str | Path) -> list[pq.ColumnChunkMetaData]:
    """Where each row group of a Parquet file keeps its text."""
    schema = metadata.schema.to_arrow_schema()
    try:
        name = choose_column(schema.names, wanted)
    except LookupError as error:
        raise UserError(f"{origin}: {error}") from error
    leaves = [index for index in range(metadata.num_columns) if metadata.schema.column(index).path == name]
    if len(leaves) > 1:
        raise UserError(f"{origin}: has {len(leaves)} columns named '{name}'; keep one")
    kind = schema.field(name).type
    if not leaves or not (metadata.schema.column(leaves[0]).physical_type == "BYTE_ARRAY" or pa.types.is_null(kind)):
        raise UserError(f"{origin}: column '{name}' holds {kind}, not text; choose another with text_column=NAME")
    return [metadata.row_group(group).column(leaves[0]) for group in range(metadata.num_row_groups)]


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Buffered, so that a row group of gigabytes is read a page at a time.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        detail = " ".join(str(error).split())
        raise UserError(f"{path}: cannot be read as Parquet ({detail}); is it damaged or cut short?") from error


def _read_parquet(path: Path, piece: Piece, reading: Reading) -> Iterator[Batch]:
    with _open_parquet(path) as file:
        chunks = text_chunks(file.metadata, reading.text_column, path)
        row = 1 + sum(chunk.num_values for chunk in chunks[: piece.start])
        for group, chunk in list(enumerate(chunks))[piece.start : piece.stop]:
            # Dictionary encoding hides how large repeated rows are, hence the low ceiling.
            rows = min(max(_BATCH_BYTES * chunk.num_values // max(chunk.total_uncompressed_size, 1), 1), 1024)
            for table in file.iter_batches(rows, [group], [chunk.path_in_schema], use_threads=False):
                batch = _checked(table.column(0), path, row)
                if batch.sizes.max(initial=0) > reading.max_document_bytes:
                    raise UserError(f"{path}, row {row + batch.sizes.argmax()}: {too_long(reading)}")
                yield batch
                row += len(batch)


def _checked(column: pa.Array, path: Path, first_row: int) -> Batch:
    """Parquet's readers take a string column's bytes on trust."""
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
