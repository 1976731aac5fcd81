"""The two stages of the work.

First each task turns its documents into two runs of tokens, one for each split. Then the runs are concatenated, cut
into sequences and written as shards. Cutting so late makes the shards depend on the documents alone, and drops only one
tail in each split.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash
from pydantic import BaseModel

from data_prep.documents import Batch, read_piece
from data_prep.encoders import Encoded, FastEncoder, FastPathError, ReferenceEncoder
from data_prep.examples import DocumentEncoder
from data_prep.inputs import refuse_changed
from data_prep.manifest import SPLITS, DocumentCounts, Shard, Split
from data_prep.plan import Plan, Task, Workspace
from data_prep.recipe import Recipe
from data_prep.shards import RecordFormat, Slot, lay_out_shards, pad_examples, size_problem, write_shard
from data_prep.vocabulary import Vocabulary
from data_prep.workers import in_workers
from looped_common.errors import UserError
from looped_common.files import atomic_file, sha256_json
from looped_common.progress import Progress, format_count, note

# One row a document, so that a budget ends at the same document however tasks were cut. An empty one has 0 tokens.
_LEDGER = np.dtype([("file", "<u4"), ("tokens", "<u4"), ("is_val", "?"), ("is_repaired", "?")])
_BLOCK_BYTES = 4 << 20


class Receipt(BaseModel):
    key: str
    encoder: Literal["gigatoken", "tokenizers"]
    documents: DocumentCounts
    tokens: dict[str, int]
    last_file: int


class TaskRunner:
    def __init__(self, recipe: Recipe, plan: Plan, workspace: Workspace, vocabulary: Vocabulary) -> None:
        self.recipe, self.plan, self.workspace, self.vocabulary = recipe, plan, workspace, vocabulary
        self._documents = DocumentEncoder(recipe, vocabulary, plan.has_labels)

    def receipt(self, task: Task) -> Receipt | None:
        key = self.plan.key(task)
        return self.workspace.load(f"tasks/{key}", Receipt) if self.output(key, "ledger").exists() else None

    def trusted_receipt(self, task: Task) -> Receipt | None:
        """Once gigatoken has been wrong anywhere, none of its work counts."""
        receipt = self.receipt(task)
        return None if receipt and receipt.encoder == "gigatoken" and self.workspace.fallback_reason else receipt

    def output(self, key: str, kind: str) -> Path:
        return self.workspace.root / "tasks" / f"{key}.{kind}"

    def cut_at(self, receipt: Receipt, train_tokens: int) -> Receipt:
        """The receipt as if the task had stopped at the document that brought it to `train_tokens`."""
        ledger = self._ledger(receipt)
        last = np.searchsorted(np.cumsum(ledger["tokens"] * self._is_in(ledger, "train"), dtype=np.int64), train_tokens)
        return self._summarize(ledger[: last + 1], receipt.key, receipt.encoder)

    def lengths(self, receipt: Receipt, split: str) -> np.ndarray:
        """The tokens of each of a task's documents in a split."""
        ledger = self._ledger(receipt)
        return ledger["tokens"][self._is_in(ledger, split)]

    def run(self, tasks: list[Task], workers: int) -> None:
        if not tasks:
            return
        is_fast = not self.workspace.fallback_reason and self._fast is not None
        if not is_fast and self.recipe.kind != "ids" and not self.plan.tokenizer.chat:
            note(f"using the slower tokenizers library: {self.workspace.fallback_reason}")
        weight_left, weight_done, tokens = sum(task.weight for task in tasks), 1, 0
        with in_workers(self._run_one, tasks, workers) as results, Progress("tokenizing", len(tasks)) as progress:
            for task, receipt in results:
                weight_left, weight_done = weight_left - task.weight, weight_done + task.weight
                tokens += sum(receipt.tokens.values())
                speed = f"{format_count(tokens)} tokens  {format_count(tokens / progress.elapsed)} tokens/s"
                progress.advance(1, speed, progress.elapsed * weight_left / weight_done)
        if is_fast and (reason := self.workspace.fallback_reason):
            note(f"changed to the slower tokenizers library, which redoes all of gigatoken's work: {reason}")

    @cached_property
    def _fast(self) -> FastEncoder | None:
        try:
            if self.recipe.encoder == "tokenizers":
                raise FastPathError("the recipe sets encoder: tokenizers")
            if self.plan.tokenizer.chat or self.recipe.kind == "ids":
                raise FastPathError("gigatoken is not used with conversations or ids_column")
            return FastEncoder(self.vocabulary.tokenizer)
        except FastPathError as error:
            self.workspace.fall_back(str(error))
            return None

    def _run_one(self, task: Task) -> Receipt:
        if not self.workspace.fallback_reason and self._fast:
            try:
                self._fast.restart_sample()
                return self._encode(task, self._fast)
            except FastPathError as error:
                self.workspace.fall_back(str(error))
        return self._encode(task, ReferenceEncoder(self.vocabulary.tokenizer))

    def _encode(self, task: Task, encoder: FastEncoder | ReferenceEncoder) -> Receipt:
        key, ledgers, train_tokens = self.plan.key(task), [np.empty(0, _LEDGER)], 0
        batches = (
            (index, self._path(index), batch)
            for index, piece in task.pieces
            for batch in read_piece(self._path(index), piece, self.recipe)
        )
        with ExitStack() as stack:
            paths = {kind: stack.enter_context(atomic_file(self.output(key, kind))) for kind in (*SPLITS, "ledger")}
            files = {kind: stack.enter_context(path.open("wb")) for kind, path in paths.items()}
            for index, path, batch in batches:
                train, val, ledger = self._divide(batch, self._documents.encode(batch, encoder, path))
                ledger["file"] = index
                for kind, content in (("train", train), ("val", val), ("ledger", ledger)):
                    files[kind].write(content.data)
                ledgers.append(ledger)
                train_tokens += len(train)
                if train_tokens >= (self.recipe.train_tokens_wanted or np.inf):
                    break  # a compressed file is one task, however far past the budget it goes
            if not self.recipe.dataset:  # the key hashes the files' content, which may be changed and then restored
                refuse_changed(self.plan.source.files[index] for index, _ in task.pieces)
        name: Literal["gigatoken", "tokenizers"] = "gigatoken" if isinstance(encoder, FastEncoder) else "tokenizers"
        receipt = self._summarize(np.concatenate(ledgers), key, name)
        self.workspace.save(f"tasks/{key}", receipt)
        return receipt

    def _divide(self, batch: Batch, encoded: Encoded) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A batch's training tokens, its validation tokens and its ledger."""
        ledger = np.zeros(len(batch), _LEDGER)
        ledger["tokens"] = encoded.lengths
        ledger["is_val"] = (encoded.lengths > 0) & _is_held_out(batch, self.recipe.val_fraction)
        ledger["is_repaired"][batch.repaired] = True
        train, val = (encoded.ids[np.repeat(self._is_in(ledger, split), encoded.lengths)] for split in SPLITS)
        return train, val, ledger

    def _is_in(self, ledger: np.ndarray, split: str) -> np.ndarray:
        """Which documents go into `split`. An example with labels is packed whole, or not at all."""
        longest = self.recipe.seq_len if self.plan.has_labels else np.inf
        return (ledger["tokens"] > 0) & (ledger["tokens"] <= longest) & (ledger["is_val"] == (split == "val"))

    def _summarize(self, ledger: np.ndarray, key: str, encoder: Literal["gigatoken", "tokenizers"]) -> Receipt:
        train, val = (ledger[self._is_in(ledger, split)] for split in SPLITS)
        kept, empty = len(train) + len(val), int(np.count_nonzero(ledger["tokens"] == 0))
        documents = DocumentCounts(
            read=len(ledger),
            kept=kept,
            empty=empty,
            too_long=len(ledger) - kept - empty,
            repaired=int(train["is_repaired"].sum() + val["is_repaired"].sum()),
            train=len(train),
            val=len(val),
        )
        totals = {"train": int(train["tokens"].sum()), "val": int(val["tokens"].sum())}
        last_file = int(ledger["file"].max(initial=0))
        return Receipt(key=key, encoder=encoder, documents=documents, tokens=totals, last_file=last_file)

    def _ledger(self, receipt: Receipt) -> np.ndarray:
        return np.fromfile(self.output(receipt.key, "ledger"), _LEDGER, receipt.documents.read)

    def _path(self, index: int) -> Path:
        return self.plan.local_path(self.recipe, self.plan.candidates[index])


def _is_held_out(batch: Batch, fraction: float) -> np.ndarray:
    """Which documents go to validation. Only the text is hashed, so copies of a document land in one split."""
    threshold = int(fraction * 2**64)
    return np.array([value < threshold for value in map(xxhash.xxh3_64_intdigest, batch.views())], bool)


class Packer:
    def __init__(self, runner: TaskRunner, receipts: list[Receipt]) -> None:
        self._runner, self._receipts, self._workspace = runner, receipts, runner.workspace
        self._seq_len = runner.recipe.seq_len
        self._record = RecordFormat(self._seq_len, runner.plan.tokenizer.dtype, runner.plan.has_labels)
        self._token = np.dtype((self._record.dtype, self._record.shape[:-1]))
        self._starts = {
            split: list(itertools.accumulate((receipt.tokens[split] for receipt in receipts), initial=0))
            for split in SPLITS
        }
        # Shards that were cut from other tokens, before an input was mended, do not count as done.
        self._version = sha256_json([receipt.model_dump() for receipt in receipts])[:16]
        self._cuts = {split: self._cut(split) for split in SPLITS}
        self._slots = [
            slot
            for split, cuts in self._cuts.items()
            for slot in lay_out_shards(split, len(cuts) - 1, self._record, runner.recipe.shard_bytes)
        ]

    def tasks_to_redo(self) -> list[int]:
        """The tasks whose tokens are gone, although a shard still needs them."""
        needed = {(task, slot.split) for slot in self._unwritten() for task in self._tasks_in(slot)}
        return sorted({task for task, split in needed if not self._has_tokens(task, split)})

    def run(self, workers: int) -> dict[str, Split]:
        slots, tokens = self._unwritten(), 0
        users = Counter((task, slot.split) for slot in slots for task in self._tasks_in(slot))
        with (
            in_workers(self._write, slots, workers) as results,
            Progress("writing shards", len(self._slots), start=len(self._slots) - len(slots)) as progress,
        ):
            for slot, _ in results:
                for task in self._tasks_in(slot):
                    users[task, slot.split] -= 1
                    if not users[task, slot.split]:  # so that the disk never holds the corpus twice
                        self._runner.output(self._receipts[task].key, slot.split).unlink()
                tokens += (slot.stop - slot.start) * self._seq_len
                progress.advance(1, f"{format_count(tokens / progress.elapsed)} tokens/s")
        return {split: self._close(split) for split in SPLITS}

    def _cut(self, split: str) -> Sequence[int]:
        """Where each sequence starts among the split's tokens, and where the last one ends."""
        if not self._record.has_labels:
            return range(0, self._starts[split][-1] + 1, self._seq_len)
        lengths = [self._runner.lengths(receipt, split) for receipt in self._receipts]
        ends, cuts = np.cumsum(np.concatenate(lengths), dtype=np.int64), [0]
        while cuts[-1] < self._starts[split][-1]:  # as many whole examples as fit
            cuts.append(int(ends[np.searchsorted(ends, cuts[-1] + self._seq_len, side="right") - 1]))
        return cuts

    def _receipt_name(self, slot: Slot) -> str:
        return f"shards/{self._version}-{slot.split}-{slot.start}"

    def _written(self, slot: Slot) -> Shard | None:
        shard = self._workspace.load(self._receipt_name(slot), Shard)
        return shard if shard and not size_problem(self._workspace.folder, shard) else None

    def _unwritten(self) -> list[Slot]:
        return [slot for slot in self._slots if not self._written(slot)]

    def _tasks_in(self, slot: Slot) -> range:
        starts, cuts = self._starts[slot.split], self._cuts[slot.split]
        return range(bisect.bisect_right(starts, cuts[slot.start]) - 1, bisect.bisect_left(starts, cuts[slot.stop]))

    def _has_tokens(self, task: int, split: str) -> bool:
        receipt = self._receipts[task]
        path = self._runner.output(receipt.key, split)
        return path.exists() and path.stat().st_size >= receipt.tokens[split] * self._token.itemsize

    def _write(self, slot: Slot) -> None:
        shard = write_shard(self._workspace.folder, slot.name, self._record, slot.start, lambda: self._blocks(slot))
        self._workspace.save(self._receipt_name(slot), shard)

    def _blocks(self, slot: Slot) -> Iterator[np.ndarray]:
        starts, cuts = self._starts[slot.split], self._cuts[slot.split]
        rows = max(_BLOCK_BYTES // self._record.size, 1)
        for row in range(slot.start, slot.stop, rows):
            block, runs = slot._replace(start=row, stop=min(row + rows, slot.stop)), []
            for task in self._tasks_in(block):
                first = max(cuts[block.start], starts[task])
                count = min(cuts[block.stop], starts[task + 1]) - first
                path = self._runner.output(self._receipts[task].key, slot.split)
                runs.append(np.fromfile(path, self._token, count, offset=(first - starts[task]) * self._token.itemsize))
                if len(runs[-1]) != count:
                    raise UserError(f"{path}: was cut short while in use; run the command again")
            if self._record.has_labels:
                lengths = np.diff(cuts[block.start : block.stop + 1])
                yield pad_examples(np.concatenate(runs), lengths, self._seq_len, self._runner.plan.tokenizer.eos_id)
            else:
                yield np.concatenate(runs).reshape(-1, self._seq_len)

    def _close(self, split: str) -> Split:
        slots = [slot for slot in self._slots if slot.split == split]
        shards = [shard for slot in slots if (shard := self._written(slot))]
        if len(shards) != len(slots):
            raise UserError(f"{self._workspace.folder}: a shard vanished after it was written; run the command again")
        folder = self._workspace.folder / split
        folder.mkdir(exist_ok=True)
        for stale in set(folder.glob(f"{split}-*.tar")) - {self._workspace.folder / slot.name for slot in slots}:
            stale.unlink()
        tokens, cuts = self._starts[split][-1], self._cuts[split]
        return Split(tokens=tokens, sequences=len(cuts) - 1, dropped_tokens=tokens - cuts[-1], shards=shards)
