"""A task's rows, from the Hub or from a folder of JSONL files, and the snapshot that turns one into the other."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import datasets
import pyarrow as pa

from looped_common.errors import UserError, some_of
from looped_common.files import read_json, read_text, sha256_json, write_json, write_text
from looped_common.progress import note, warn
from pipeline.evaluate.catalog import COLUMNS
from pipeline.evaluate.lookup import Definition, explain

Row = dict[str, Any]

_ORIGIN, _ROWS = ".source.json", "rows_sha256"
_JSON_TYPES: dict[Any, str] = {str: "text in quotes", int: "a whole number", list: "a list", dict: "an object"}


class _Unreachable(UserError):
    """A task's source is gone or offline, rather than malformed."""


@dataclass(frozen=True)
class Split:
    source: str
    places: list[str]  # where each row is, for messages
    rows: list[Row]

    @property
    def sha256(self) -> str:
        return sha256_json(self.rows)

    def as_dataset(self) -> datasets.Dataset:
        columns = {}
        for key in dict.fromkeys(key for row in self.rows for key in row):
            try:
                columns[key] = pa.array([row.get(key) for row in self.rows])
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise UserError(f"{self.source}: column '{key}' must hold one type ({explain(error)})") from error
        return datasets.Dataset(pa.table(columns), fingerprint="rows")


def check_files(definitions: Sequence[Definition], folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; `looped fetch-tasks` makes one for --task-data")
    needed = [(definition, split) for definition in definitions for split in definition.needed_splits]
    if missing := [_file_name(*each) for each in needed if not (folder / _file_name(*each)).is_file()]:
        raise UserError(f"{folder}: lacks {some_of(missing)}; run `looped fetch-tasks`, or choose tasks with --tasks")
    for definition, split in needed:
        _check_origin(definition, split, folder)


def read_split(definition: Definition, name: str, folder: Path | None) -> Split:
    split = _from_hub(definition, name) if folder is None else _from_file(folder / _file_name(definition, name))
    if not split.rows:
        raise UserError(f"{split.source}: has no rows")
    for place, row in zip(split.places, split.rows, strict=True):
        _check_row(row, place, definition.name)
    return split


def fetch_tasks(definitions: Sequence[Definition], folder: Path, any_shots: bool = False) -> None:
    """With `any_shots`, also the splits that shots would come from if they were asked for."""
    for definition in definitions:
        for split in definition.needed_splits:
            _fetch(definition, split, folder)
        if any_shots and definition.shot_split not in (None, *definition.needed_splits):
            try:
                _fetch(definition, str(definition.shot_split), folder)
            except UserError as error:
                warn(f"{definition.name} can only be scored zero-shot from this folder: {error}")


def check_snapshot(definitions: Sequence[Definition], folder: Path) -> None:
    """`check_files`, and that no source which can be read from here has changed since it was fetched."""
    check_files(definitions, folder)
    for definition in definitions:
        for split in definition.needed_splits:
            with suppress(_Unreachable):
                if _changed_rows(definition, split, path := folder / _file_name(definition, split)):
                    raise UserError(
                        f"{path}: its source has changed; run `looped fetch-tasks` on that folder again or, to keep "
                        f"these rows, delete {path.with_suffix(_ORIGIN).name}"
                    )


def _fetch(definition: Definition, split: str, folder: Path) -> None:
    """A file already there is kept, so that an interrupted fetch continues, unless its source has changed."""
    path = folder / _file_name(definition, split)
    if not path.is_file():
        return _write(read_split(definition, split, None), _origin(definition, split), path)
    _check_origin(definition, split, folder)
    try:
        rows = _changed_rows(definition, split, path)
    except _Unreachable as error:
        return warn(f"{path}: is used as it is, since {str(error).partition('; without')[0]}")
    if rows is None:
        return note(f"{path}: already there")
    if _fetched_hash(path) != _from_file(path).sha256:
        raise UserError(f"{path}: was edited, and its source has changed too; move it away, or undo one of the edits")
    return _write(rows, _origin(definition, split), path)


def _write(split: Split, origin: dict[str, Any], path: Path) -> None:
    """Write the rows last, so that an interrupted fetch leaves no rows under another source's record."""
    path.unlink(missing_ok=True)
    write_json(path.with_suffix(_ORIGIN), origin | {_ROWS: split.sha256})
    write_text(path, "".join(json.dumps(row) + "\n" for row in split.rows))
    note(f"{path}: {len(split.rows):,} rows")


def _changed_rows(definition: Definition, split: str, path: Path) -> Split | None:
    """The rows that the source of a fetched file has now, if they have changed."""
    if not (definition.may_change and path.with_suffix(_ORIGIN).is_file()):
        return None
    rows = read_split(definition, split, None)
    return None if rows.sha256 == _fetched_hash(path) else rows


def _fetched_hash(path: Path) -> str:
    return read_json(path.with_suffix(_ORIGIN)).get(_ROWS) or _from_file(path).sha256


def _file_name(definition: Definition, split: str) -> str:
    return definition.name + (".jsonl" if split == definition.split else ".fewshot.jsonl")


def _origin(definition: Definition, split: str) -> dict[str, Any]:
    origin = {key: definition.config.get(key) for key in ("dataset_path", "dataset_name", "dataset_kwargs")}
    return json.loads(json.dumps(origin | {"split": split}, default=str))


def _check_origin(definition: Definition, split: str, folder: Path) -> None:
    """Refuse a file that was fetched for another task of the same name. A file with no record is trusted."""
    path = folder / _file_name(definition, split)
    record = path.with_suffix(_ORIGIN)
    if not (definition.config.get("dataset_path") and record.is_file()):
        return
    if not _origin(definition, split).items() <= read_json(record).items():
        raise UserError(
            f"{path}: was fetched from another source than the task {definition.name} now names (see {record.name}); "
            "delete both files, rename the task, or use another folder"
        )


@contextmanager
def without_progress_bars() -> Iterator[None]:
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            datasets.enable_progress_bars()


def _check_row(row: Row, place: str, task: str) -> None:
    for column, kind in COLUMNS.get(task.partition("/")[0], {}).items():
        value = row.get(column)
        if _has_null(value):
            raise UserError(f"{place}: column '{column}' is missing or null, and {task} needs it")
        if not isinstance(value, kind):
            wanted = " or ".join(_JSON_TYPES[each] for each in get_args(kind) or [kind])
            raise UserError(f"{place}: column '{column}' must be {wanted}, not {json.dumps(value)[:40]}")


def _has_null(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_null, value.values() if isinstance(value, dict) else value))
    return value is None


def _from_file(path: Path) -> Split:
    split = Split(str(path), [], [])
    # splitlines() would also break at characters that a JSON string may hold.
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        # Files that were joined keep their byte-order marks.
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        place = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{place}: not valid JSON ({error.msg}); write one object on each line") from error
        if not isinstance(row, dict):
            raise UserError(f"{place}: not a JSON object; write one on each line")
        split.places.append(place)
        split.rows.append(row)
    return split


def _from_hub(definition: Definition, split: str) -> Split:
    config = definition.config
    source = f"{config.get('dataset_path')} ({definition.name})"
    options = {key: value for key, value in (config.get("dataset_kwargs") or {}).items() if key != "trust_remote_code"}
    metadata = config.get("metadata") or {}
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # telemetry
    try:
        with without_progress_bars(), TemporaryDirectory() as scratch:
            if callable(config.get("custom_dataset")):
                splits = config["custom_dataset"](**metadata, **options)
            else:
                # The cache of `datasets` would give a URL's first content for ever.
                options |= {"cache_dir": scratch} if definition.may_change else {}
                splits = datasets.load_dataset(config["dataset_path"], config.get("dataset_name"), **options)
            dataset = splits[split]
            if metadata.get("process_on_fetch"):
                dataset = config["process_docs"](dataset)
            listed = dataset.to_list()
    except Exception as error:  # the Hub's client, Arrow and datasets each raise their own
        raise (_Unreachable if isinstance(error, OSError) else UserError)(
            f"{source}: cannot be loaded ({explain(error)}); "
            "without internet, give --task-data a folder that `looped fetch-tasks` made elsewhere"
        ) from error
    # Round-trip through JSON, so that the Hub and a snapshot of it give the same rows.
    rows = json.loads(json.dumps(listed, default=str))
    return Split(source, [f"{source}, row {index}" for index in range(len(rows))], rows)
