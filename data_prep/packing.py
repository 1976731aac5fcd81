"""The second stage: the tasks' tokens, laid end to end, are cut into sequences and written as shards.

Cutting only now is what makes the shards depend on the documents alone, and leaves one dropped tail a split.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_prep.manifest import SPLITS, Shard, Split
from data_prep.shards import RecordFormat, size_problem, write_shard
from data_prep.tasks import Receipt, TaskRunner
from data_prep.workers import in_workers
from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.progress import Progress, format_count

_BLOCK_BYTES = 4 << 20


class _Slot(NamedTuple):
    """A shard to be: sequences `start` to `stop` of a split."""

    name: str
    split: str
    start: int
    stop: int


class Packer:
    def __init__(self, runner: TaskRunner, receipts: list[Receipt]) -> None:
        self._runner, self._receipts, self._workspace = runner, receipts, runner.workspace
        self._seq_len = runner.recipe.seq_len
        self._record = RecordFormat(self._seq_len, runner.plan.tokenizer.dtype)
        self._starts = {
            split: list(itertools.accumulate((receipt.tokens[split] for receipt in receipts), initial=0))
            for split in SPLITS
        }
        # Shards that were cut from other tokens, before an input was mended, do not count as done.
        self._version = sha256_json([receipt.model_dump() for receipt in receipts])[:16]
        self._slots = [slot for split in SPLITS for slot in self._lay_out(split)]

    def tasks_to_redo(self) -> list[int]:
        """Those whose tokens are gone, although a shard still needs them."""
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

    def _lay_out(self, split: str) -> Iterator[_Slot]:
        sequences = self._starts[split][-1] // self._seq_len
        per_shard = max(self._runner.recipe.shard_bytes // self._record.size, 1)
        for number, start in enumerate(range(0, sequences, per_shard)):
            yield _Slot(f"{split}/{split}-{number:06}.tar", split, start, min(start + per_shard, sequences))

    def _receipt_name(self, slot: _Slot) -> str:
        return f"shards/{self._version}-{slot.split}-{slot.start}"

    def _written(self, slot: _Slot) -> Shard | None:
        shard = self._workspace.load(self._receipt_name(slot), Shard)
        return shard if shard and not size_problem(self._workspace.folder, shard) else None

    def _unwritten(self) -> list[_Slot]:
        return [slot for slot in self._slots if not self._written(slot)]

    def _tasks_in(self, slot: _Slot) -> range:
        starts = self._starts[slot.split]
        first = bisect.bisect_right(starts, slot.start * self._seq_len) - 1
        return range(first, bisect.bisect_left(starts, slot.stop * self._seq_len))

    def _has_tokens(self, task: int, split: str) -> bool:
        receipt = self._receipts[task]
        path = self._runner.output(receipt.key, split)
        return path.exists() and path.stat().st_size >= receipt.tokens[split] * self._record.dtype.itemsize

    def _write(self, slot: _Slot) -> None:
        shard = write_shard(self._workspace.folder, slot.name, self._record, slot.start, lambda: self._blocks(slot))
        self._workspace.save(self._receipt_name(slot), shard)

    def _blocks(self, slot: _Slot) -> Iterator[np.ndarray]:
        starts, dtype = self._starts[slot.split], self._record.dtype
        rows = max(_BLOCK_BYTES // self._record.size, 1)
        for row in range(slot.start, slot.stop, rows):
            block, runs = slot._replace(start=row, stop=min(row + rows, slot.stop)), []
            for task in self._tasks_in(block):
                first = max(block.start * self._seq_len, starts[task])
                count = min(block.stop * self._seq_len, starts[task + 1]) - first
                path = self._runner.output(self._receipts[task].key, slot.split)
                runs.append(np.fromfile(path, dtype, count, offset=(first - starts[task]) * dtype.itemsize))
                if len(runs[-1]) != count:
                    raise UserError(f"{path}: was cut short while in use; run the command again")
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
        sequences, dropped = divmod(self._starts[split][-1], self._seq_len)
        return Split(tokens=self._starts[split][-1], sequences=sequences, dropped_tokens=dropped, shards=shards)
