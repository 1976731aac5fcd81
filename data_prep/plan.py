"""A data folder while it is being made: the plan, and a receipt for each piece of finished work.

The plan is the files to read, in order, cut into tasks. It divides the work, and never changes the shards' content. A
receipt is written after the files that it records, so a run that dies at any point leaves no partial file trusted.
"""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from data_prep.documents import Batch, FilePiece, cut_into_pieces, read_piece
from data_prep.encoders import ReferenceEncoder
from data_prep.examples import DocumentEncoder
from data_prep.inputs import describe_file, warn_of_odd_files
from data_prep.manifest import PLAIN_VERSION, SPLITS, WORK, Source, SourceFile, TokenizerRecord
from data_prep.migrations import one_column_downloads, rules_changed_for
from data_prep.recipe import Recipe
from data_prep.vocabulary import Vocabulary
from looped_common.errors import UserError
from looped_common.files import is_visible, read_json, read_text, sha256_json, write_json, write_text
from looped_common.lock import WriterLock, is_held

_MARGIN = 1.03  # an estimate that falls short costs a cluster user another trip through the queue
RecordT = TypeVar("RecordT", bound=BaseModel)

_OURS = ("lock", "plan.lock", "plan.json", "fallback.txt", "tasks", "shards")


class Task(BaseModel):
    pieces: list[tuple[int, FilePiece]] = []  # each piece with its file's index in the plan
    weight: int = 0
    expected_tokens: float = 0  # a cautious estimate of its training tokens, made only under a budget


class Plan(BaseModel):
    settings: dict[str, Any]
    tokenizer: TokenizerRecord
    source: Source  # with the files taken so far, which are the first of the candidates
    patterns: list[str]
    candidates: list[str]
    task_bytes: int
    tasks: list[Task] = []
    is_fetched: bool = False
    has_labelled_ids: bool = False
    rules: int = 1

    @property
    def has_labels(self) -> bool:
        return self.has_labelled_ids or bool(self.settings.keys() & {"prompt_column", "messages_column"})

    @property
    def has_more_files(self) -> bool:
        return len(self.source.files) < len(self.candidates)

    def key(self, task: Task) -> str:
        """A name for the task's output that changes with every input to it, so stale output is never reused."""
        files, tokenizer = self.source.files, self.tokenizer
        pieces = [(index, files[index].sha256 or files[index].name, piece) for index, piece in task.pieces]
        content = [self.settings, tokenizer.hash, tokenizer.eos_id, self.source.revision, pieces]
        if tokenizer.starts_with_bos or tokenizer.chat or rules_changed_for(self.settings, self.candidates):
            content += [self.rules, self.has_labels, tokenizer.model_dump(mode="json", exclude={"name"})]
        return sha256_json(content)[:24]

    def local_path(self, recipe: Recipe, name: str) -> Path:
        return local_path(self.source, recipe, name)

    def download(self, recipe: Recipe, name: str) -> SourceFile:
        return SourceFile(name=name, bytes=download(self.source, recipe, name).stat().st_size)


def local_path(source: Source, recipe: Recipe, name: str) -> Path:
    return _download_folder(source, recipe, name) / name if source.dataset else Path(name)


def download(source: Source, recipe: Recipe, name: str) -> Path:
    from data_prep.hub import download_file

    download_file(source, name, _download_folder(source, recipe, name))
    return local_path(source, recipe, name)


def _download_folder(source: Source, recipe: Recipe, name: str) -> Path:
    whole = recipe.download_folder / str(source.dataset).replace("/", "--") / str(source.revision)
    sparse = one_column_downloads(whole, recipe.text_column)
    return sparse if recipe.kind == "text" and (sparse / name).exists() else whole


def first_documents(source: Source, recipe: Recipe, names: list[str]) -> list[Any]:
    """The first batch of documents, parsed, where they alone tell what is packed: texts or messages, labels or none."""
    for name in names if recipe.kind in ("answers", "ids") else ():
        path = download(source, recipe, name) if source.dataset else Path(name)
        for batch in read_piece(path, FilePiece(), recipe):
            if rows := batch.rows_to_sample():
                return [json.loads(batch.text(row)) for row in rows]
    return []


def choose_task_bytes(recipe: Recipe, source_bytes: int | None) -> int:
    """A size that gives some dozens of tasks, to keep workers evenly busy, and is small enough to redo cheaply."""
    text_bytes = min(size for size in (source_bytes, recipe.tokens and 4 * recipe.tokens, 1 << 40) if size is not None)
    # Round to a power of two, so that fixing one line of the input does not recut every task.
    return recipe.task_bytes or min(max(1 << (text_bytes // 32).bit_length(), 1 << 20), 1 << 27)


def take_files(plan: Plan, recipe: Recipe, vocabulary: Vocabulary, tokens: int | None) -> None:
    """Add files, downloading them if need be, until they should hold `tokens` more training tokens, or none is left."""
    estimator = _Estimator(recipe, vocabulary, plan.has_labels)
    task, expected = None, 0.0
    for file in _next_files(plan, recipe, one_by_one=tokens is not None):
        path = plan.local_path(recipe, file.name)
        pieces = cut_into_pieces(path, recipe, plan.task_bytes)
        density = estimator.tokens_per_weight(path, pieces[0], tokens) if tokens and pieces else 0
        for piece in pieces:
            if task is None or task.weight >= plan.task_bytes:
                plan.tasks.append(task := Task())
            task.pieces.append((len(plan.source.files), piece))
            task.weight += piece.weight
            task.expected_tokens += density * piece.weight
            expected += density * piece.weight
        plan.source.files.append(file)
        if tokens and expected >= tokens:
            break
    plan.is_fetched = True
    warn_of_odd_files(plan.source.files)


def _next_files(plan: Plan, recipe: Recipe, one_by_one: bool) -> Iterator[SourceFile]:
    names = plan.candidates[len(plan.source.files) :]
    if plan.source.dataset:
        yield from (plan.download(recipe, name) for name in names)
    elif one_by_one:
        yield from map(describe_file, names)
    else:
        with ThreadPoolExecutor(8) as pool:
            files = list(pool.map(describe_file, names))
        yield from files


class _Estimator:
    """Measures the text in each file's first piece, and tokenizes a little of it."""

    def __init__(self, recipe: Recipe, vocabulary: Vocabulary, has_labels: bool) -> None:
        self._recipe, self._encoder = recipe, ReferenceEncoder(vocabulary.tokenizer)
        self._documents = DocumentEncoder(recipe, vocabulary, has_labels)
        self._allowance = 200_000.0  # bytes that may be tokenized; grows with the text read
        self._sampled_bytes = self._sampled_tokens = 0

    def tokens_per_weight(self, path: Path, piece: FilePiece, enough: int) -> float:
        text_bytes, documents, tokens = 0, 0, 0.0
        for batch in read_piece(path, piece, self._recipe):
            rows = batch.rows_to_sample()
            text_bytes += int(batch.sizes.sum())
            documents += len(rows)
            self._allowance += batch.sizes.sum() / 500
            for row in rows:
                if self._allowance <= 0:
                    break
                self._sample(batch.text(row)[: 20_000 if self._recipe.kind == "text" else None], path)
            tokens = documents + text_bytes * self._sampled_tokens / max(self._sampled_bytes, 1)
            tokens *= (1 - self._recipe.val_fraction) / _MARGIN
            if tokens > enough:
                break
        return tokens / max(piece.weight, 1)

    def _sample(self, text: str, path: Path) -> None:
        size = len(text.encode())
        self._allowance -= size
        self._sampled_bytes += size
        self._sampled_tokens += max(len(self._documents.encode(Batch.of([text]), self._encoder, path).ids) - 1, 0)


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / WORK

    def load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        path = self.root / f"{name}.json"
        try:
            return kind.model_validate(read_json(path, PLAIN_VERSION)) if path.exists() else None
        except ValidationError as error:
            raise UserError(f"{path}: damaged; delete it and run the command again") from error

    def plan(self) -> Plan | None:
        return self.load("plan", Plan) if is_visible(self.root / "plan.json") else None

    def save(self, name: str, record: BaseModel) -> None:
        write_json(self.root / f"{name}.json", {"format_version": PLAIN_VERSION} | record.model_dump(mode="json"))

    @property
    def fallback_reason(self) -> str | None:
        """Why gigatoken was given up, once any worker on any node has given it up."""
        path = self.root / "fallback.txt"
        return read_text(path) if is_visible(path) else None

    def fall_back(self, reason: str) -> None:
        if self.fallback_reason is None:
            write_text(self.root / "fallback.txt", reason)

    def lock(self) -> WriterLock:
        return WriterLock(self.root / "lock", wait=True)

    def part_lock(self, part: int, parts: int) -> WriterLock:
        """Parts run in parallel. Each takes its own lock while it holds the folder lock, and then releases that."""
        return WriterLock(self.root / "tasks" / f"part-{part}-of-{parts}.lock", wait=True)

    def wait_for_parts(self) -> None:
        for path in filter(is_held, self.root.glob("tasks/part-*.lock")):
            with WriterLock(path, wait=True):
                pass

    def is_foreign(self) -> bool:
        """Whether somebody else's files have the workspace's name. Check this first, as the workspace gets deleted."""
        return self.root.is_file() or any(path.name not in _OURS for path in self.root.glob("[!.]*"))

    def remove_temporary_files(self) -> None:
        """Delete what killed writers left. Call it only with the lock held, and once no part runs."""
        for pattern in (".*.json.*.tmp", *(f"{split}/.*.tmp" for split in SPLITS), f"{WORK}/**/.*.tmp"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def remove(self) -> None:
        # On NFS the open lock file keeps its folder alive; the next command removes what is left.
        shutil.rmtree(self.root, ignore_errors=True)
