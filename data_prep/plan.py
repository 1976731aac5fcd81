"""The plan: the files to read, in order, cut into tasks. It decides who does what, and never what the shards hold."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from tokenizers import Tokenizer

from data_prep.documents import Piece, cut_into_pieces, read_piece
from data_prep.inputs import describe_file, warn_of_odd_files
from data_prep.manifest import Source, SourceFile, TokenizerRecord
from data_prep.recipe import Recipe
from data_prep.reference import reference_ids
from looped_common.files import sha256_json

_MARGIN = 1.03  # an estimate that falls short costs a cluster user another trip through the queue


class Task(BaseModel):
    pieces: list[tuple[int, Piece]] = []  # with each one's index in the plan's files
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

    @property
    def has_more_files(self) -> bool:
        return len(self.source.files) < len(self.candidates)

    def key(self, task: Task) -> str:
        """A name for the task's output that changes with all that decides it, so no stale output is ever taken."""
        files, tokenizer = self.source.files, self.tokenizer
        pieces = [(index, files[index].sha256 or files[index].name, piece) for index, piece in task.pieces]
        return sha256_json([self.settings, tokenizer.hash, tokenizer.eos_id, self.source.revision, pieces])[:24]

    def local_path(self, recipe: Recipe, name: str) -> Path:
        if not self.source.dataset:
            return Path(name)
        version = f"{self.source.revision}-{sha256_json(recipe.text_column)[:8]}"
        return recipe.download_folder / self.source.dataset.replace("/", "--") / version / name


def choose_task_bytes(recipe: Recipe, source_bytes: int | None) -> int:
    """Some dozens of tasks, to keep workers evenly busy, and none so large that losing it would hurt."""
    text_bytes = min(size for size in (source_bytes, recipe.tokens and 4 * recipe.tokens, 1 << 40) if size is not None)
    # A power of two, so that mending one line of the input does not recut every task.
    return recipe.task_bytes or min(max(1 << (text_bytes // 32).bit_length(), 1 << 20), 1 << 27)


def take_files(plan: Plan, recipe: Recipe, tokenizer: Tokenizer, tokens: int | None) -> None:
    """Add files, downloading them if need be, until they should hold `tokens` more training tokens, or none is left."""
    estimator = _Estimator(recipe, tokenizer)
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
        from data_prep.download import download_text

        for name in names:
            path = plan.local_path(recipe, name)
            download_text(plan.source, name, recipe.text_column, path)
            yield SourceFile(name=name, bytes=path.stat().st_size)
    elif one_by_one:
        yield from map(describe_file, names)
    else:
        with ThreadPoolExecutor(8) as pool:
            files = list(pool.map(describe_file, names))
        yield from files


class _Estimator:
    """Measures the text in each file's first piece, and tokenizes a little of it."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._recipe, self._tokenizer = recipe, tokenizer
        self._allowance = 200_000.0  # bytes that may be tokenized; it grows by a little of what is read
        self._sampled_bytes = self._sampled_tokens = 0

    def tokens_per_weight(self, path: Path, piece: Piece, enough: int) -> float:
        text_bytes, documents, tokens = 0, 0, 0.0
        for batch in read_piece(path, piece, self._recipe):
            rows = batch.rows_to_sample()
            text_bytes += int(batch.sizes.sum())
            documents += len(rows)
            self._allowance += batch.sizes.sum() / 500
            for row in rows:
                if self._allowance <= 0:
                    break
                self._sample(batch.text(row)[:20_000])
            tokens = documents + text_bytes * self._sampled_tokens / max(self._sampled_bytes, 1)
            tokens *= (1 - self._recipe.val_fraction) / _MARGIN
            if tokens > enough:
                break
        return tokens / max(piece.weight, 1)

    def _sample(self, text: str) -> None:
        size = len(text.encode())
        self._allowance -= size
        self._sampled_bytes += size
        self._sampled_tokens += len(reference_ids(self._tokenizer, text))
